"""The forward of an accelerated `transformers` trunk, such as a `BertModel`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from prenorm.acceleration.forwards import Forward, Inputs, TrunkForward
from prenorm.acceleration.holders import is_sentence_model
from prenorm.acceleration.state import State
from prenorm.acceleration.survey import class_of
from prenorm.kernels.cpu import openmp
from prenorm.pretrained import tasks
from prenorm.pretrained.families import table_for
from prenorm.pretrained.families.base import Table
from prenorm.runtime import internals
from prenorm.runtime.context import interception, reference
from prenorm.runtime.request import Request

_FLAGS = "output_attentions", "output_hidden_states", "return_dict", "use_cache"
# What callers pass to any model, and to no effect unless its table lists it.
IGNORED = "token_type_ids", "num_items_in_batch", "special_tokens_mask", "length"


def forward_for(module: nn.Module, skip_padding: bool) -> "ModelForward | None":
    table = table_for(class_of(module), module)
    return None if table is None else ModelForward(module, table, skip_padding)


class NoCache(Cache):
    """Stands where a cache would be that nobody has asked for, so that its use is an error."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "an accelerated model fills a cache only if called with use_cache=True"
        )

    def __repr__(self) -> str:
        return "NoCache()"


class ModelForward(TrunkForward):
    def __init__(self, trunk: nn.Module, table: Table, skip_padding: bool) -> None:
        super().__init__(trunk, table, skip_padding)
        self.table = table

    def run(self, inputs: Inputs) -> Any:
        if (hidden := tasks.current.hidden) is not None:
            return self.table.output(**self.table.finish(self.module, hidden, {}))
        return super().run({name: value for name, value in inputs.items() if value is not None})

    def refuses(self, inputs: Inputs) -> str | None:
        for name, value in inputs.items():
            if name in self.table.inputs:
                if not isinstance(value, (Tensor, bool)):
                    return f"{name} is a {type(value).__name__}, and not a tensor"
            elif name not in IGNORED and name not in _FLAGS:
                return f"the call has {name}"
        if inputs.get("use_cache"):
            return "the call asks for a cache"
        if not isinstance(self._flag(inputs, "output_hidden_states"), bool):
            return "output_hidden_states chooses layers"
        mask, main = inputs.get("attention_mask"), inputs.get(self.table.inputs[0])
        if isinstance(mask, Tensor) and main is not None and mask.device != main.device:
            return "attention_mask is on another device"
        return self.table.refuses_inputs(self.module, inputs)

    def _flag(self, inputs: Inputs, name: str) -> Any:
        return inputs[name] if name in inputs else getattr(self.module.config, name, None) or False

    def outputs_configured(self) -> tuple[bool, bool]:
        """Whether the configuration asks for the maps, and for the hidden states."""
        settings = vars(self.module.config)  # its attributes take microseconds
        return bool(settings.get("_output_attentions")), bool(settings.get("output_hidden_states"))

    def embed(self, state: State, inputs: Inputs, skipped: Tensor | None) -> Tensor:
        """The input of the first layer. What it holds at `skipped` positions means nothing."""
        kind, ids = self.table.summed, inputs.get("input_ids")
        if kind and state.memory and ids is not None and "position_ids" not in inputs:
            known = state.memory.derived
            if "summed" not in known:
                known["summed"] = kind.of(self.module.embeddings, self.view.survey.package)
            if (summed := known["summed"]) and not internals.is_traced(ids):
                x: Tensor = summed.embed(ids, inputs.get("token_type_ids"), skipped)
                return x
        openmp.ask_only_for_what_is_granted()  # the embeddings' convolutions run on oneDNN
        return self.table.embed(self.module, inputs)

    def compute(self, state: State, inputs: Inputs) -> Any:
        padding = self.table.padding(self.module, inputs)
        read, afterwards = (None, None) if padding is None else self._padding_read(padding, inputs)
        if read is not None and (reason := self._why_padding_differs()):
            return self.decline(reason, inputs)
        request = Request(bool(self._flag(inputs, "output_attentions")))
        skips, with_states = read is not True, self._flag(inputs, "output_hidden_states")
        if isinstance(read, Tensor) and padding is not None:  # queries like any other, but no keys
            hidden_keys = read[:, None, None].expand(-1, 1, read.shape[1], -1)
            request, padding = request._replace(attn_mask=hidden_keys), padding & ~read
        x = self.embed(state, inputs, padding if skips else None)
        # Only in the reference does the output have a gradient with respect to the maps.
        with reference() if request.need_weights and torch.is_grad_enabled() else nullcontext():
            hidden, maps, states = self.view.run(state, x, padding, skips, request, with_states)

        fields: dict[str, Any] = self.table.finish(self.module, hidden, inputs)
        if isinstance(read, Tensor):  # what only the trunk's own pooling has needed is 0 again
            spent = (read if afterwards is None else read & ~afterwards).unsqueeze(-1)
            fields["last_hidden_state"] = hidden.masked_fill(spent, 0)
            states = states and [each.masked_fill(spent, 0) for each in states]
        return self._output(fields, states, maps if request.need_weights else None, inputs)

    def _output(
        self,
        fields: dict[str, Any],
        states: list[Tensor] | None,
        maps: list[Tensor | None] | None,
        inputs: Inputs,
    ) -> Any:
        table = self.table
        if states:
            fields["hidden_states"] = self.tied(states, fields["last_hidden_state"])
        if maps is not None:
            fields["attentions"] = tuple(each for each in maps if each is not None)
            fields |= {"cross_attentions": ()} if table.has_cross_attentions else {}
        if table.caches and self._flag(inputs, "use_cache") and not internals.is_exporting():
            fields["cache"] = NoCache()
        output = table.output(**fields)
        return output if self._flag(inputs, "return_dict") else table.as_tuple(output)

    def tied(self, states: list[Tensor], last: Tensor) -> tuple[Tensor, ...]:
        """The hidden states as the family returns them."""
        tied = getattr(self.module.config, "tie_last_hidden_states", None)
        tied = self.table.ties_last_state if tied is None else tied
        return (*states[:-1], last) if tied else tuple(states)

    def _unknown_reader(self) -> nn.Module | None:
        """A module that the user has put after the layers, and that may read all of the padding."""
        survey, task = self.view.survey, tasks.current.task
        pooler: nn.Module | None = getattr(self.module, "pooler", None)
        if pooler is not None and not survey.is_stock(pooler):
            return pooler
        model: nn.Module = self.module if task is None else task.module
        if internals.has_users_hook(self.module):
            return model
        if task is not None and not (self.knows(model) and survey.holds_stock(model, self.module)):
            return model
        return tasks.current.reader

    def _padding_read(self, padding: Tensor, inputs: Inputs) -> tuple[tasks.Read, Tensor | None]:
        """The padded positions that anything reads, and those that the task's head reads."""
        if not self.view.skip_padding:
            return True, None
        reader = self._unknown_reader()
        afterwards = tasks.padding_read(padding) if reader is None else True
        if afterwards is True:
            if interception.active:
                interception.note = tasks.why_all_is_read(reader)
            return True, None
        read = afterwards
        if (position := self.table.pooled(self.module, inputs)) is not None:
            pooled = padding & tasks.at(position, padding)
            read = pooled if read is None else read | pooled
        if read is None or not (internals.is_traced(read) or read.any()):
            return None, None
        return read, afterwards

    def _why_padding_differs(self) -> str | None:
        """A window can leave a padded query no key. Only SDPA then gives zeros, as we do."""
        if self.module.config._attn_implementation == "sdpa":
            return None
        blocks: Any = self.view.blocks
        windowed = any(block.attn.window is not None for block in blocks)
        return "the padding is read, and its values depend on the attention" if windowed else None

    def example(self) -> Inputs:
        return self.table.example(self.module) | {"return_dict": True}

    def compared(self, output: Any, inputs: Inputs) -> Tensor:
        hidden, mask = output.last_hidden_state, inputs.get("attention_mask")
        parts = [hidden if mask is None else hidden[mask == 1], output.get("pooler_output")]
        return torch.cat([part.flatten() for part in parts if part is not None])

    def knows(self, holder: nn.Module) -> bool:
        return self.view.survey.is_of_the_family(holder) and tasks.is_known(holder)

    def heads_among(self, holders: list[nn.Module]) -> list[Forward]:
        heads = [tasks.forward_for(each, self.table) for each in holders if self.knows(each)]
        heads += [tasks.SentenceForward(each) for each in holders if is_sentence_model(each)]
        return [head for head in heads if head is not None]
