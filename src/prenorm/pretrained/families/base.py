"""What a table adds for `transformers`: the trunk's steps before the layers, and after them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_outputs

from prenorm.acceleration.family import Family
from prenorm.acceleration.forwards import Inputs
from prenorm.pretrained.families.summed import Summed
from prenorm.runtime import internals

# Any other has been registered by the user, and may compute anything.
_ATTENTIONS = "eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4))


class Table(Family):
    inputs: tuple[str, ...]
    """Those that `embed` takes, the main one first. With any other, the model runs its own code."""
    summed: type[Summed] | None = None
    """If the embeddings are a sum of lookups."""
    output: Any = modeling_outputs.BaseModelOutputWithPooling
    ties_last_state = True
    """Whether the last of the `hidden_states` is taken after the final norm."""
    has_cross_attentions = False
    caches = False
    plain_heads = False
    """Whether its task heads need nothing but the hidden states and the mask."""

    def fits(self, trunk: Any) -> bool:
        return True

    def settings_of(self, trunk: Any) -> dict[str, Any]:
        settings: dict[str, Any] = vars(trunk.config).copy()
        settings["layer_types"] = tuple(settings.get("layer_types") or ())  # it may change in place
        return settings

    def refuses(self, trunk: Any) -> str | None:
        config = trunk.config
        if (attention := config._attn_implementation) not in (*_ATTENTIONS, None):
            return f"the attention is {attention!r}"
        for name in () if self.caches else ("is_decoder", "is_causal"):
            if getattr(config, name, None):
                return f"config.{name} is set"
        return None

    def refuses_inputs(self, trunk: Any, inputs: Inputs) -> str | None:
        main = self.inputs[0]
        return None if main in inputs else f"{main} is missing"

    def padding(self, trunk: Any, inputs: Inputs) -> Tensor | None:
        """(B, T), True at the positions of the hidden states that are padding."""
        return None

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        """The input of the first layer, (B, T, D). It may add to `inputs` what `finish` needs."""
        raise NotImplementedError

    def pooled(self, trunk: Any, inputs: Inputs) -> int | Tensor | None:
        """The position, or that of each sequence, which `finish` reads even if it is padding."""
        return None

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> dict[str, Tensor | None]:
        """The fields of the output."""
        return {"last_hidden_state": hidden}

    def has_pooler(self, trunk: Any) -> bool:
        return getattr(trunk, "pooler", None) is not None

    def as_tuple(self, output: Any) -> tuple[Any, ...]:
        return tuple(output.to_tuple())

    def example(self, trunk: Any) -> Inputs:
        raise NotImplementedError


class TextTable(Table):
    inputs: tuple[str, ...] = "input_ids", "inputs_embeds", "attention_mask"

    def padding(self, trunk: Any, inputs: Inputs) -> Tensor | None:
        return padding_of(inputs.get("attention_mask"))

    def refuses_inputs(self, trunk: Any, inputs: Inputs) -> str | None:
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if (ids is None) != ("inputs_embeds" in inputs):
            return "it takes exactly one of input_ids and inputs_embeds"
        shape = inputs["inputs_embeds"].shape[:-1] if ids is None else ids.shape
        if len(shape) != 2:
            return f"the tokens are {(*shape,)}, and not (B, T)"
        if mask is None:  # a position that does not follow the one before starts a new sequence
            return "position_ids come without a mask" if "position_ids" in inputs else None
        if mask.shape != shape:
            return f"attention_mask is {(*mask.shape,)}, and not (B, T) = {(*shape,)}"
        return None

    def example(self, trunk: Any) -> Inputs:
        config, device = trunk.config, next(trunk.parameters()).device
        length = min(12, getattr(config, "max_position_embeddings", 16) // 2)
        ids = torch.arange(2 * length, device=device).view(2, length) * 37 + 11
        mask = torch.ones_like(ids)
        mask[1, length // 2 + 1 :] = 0
        return {"input_ids": ids % min(config.vocab_size, 1000), "attention_mask": mask}


def padding_of(real: Tensor | None) -> Tensor | None:
    if real is None or (real.is_cpu and not internals.is_traced(real) and real.all()):
        return None  # which spares a short call the search for its tokens
    return real.logical_not()


def only(inputs: Inputs, *names: str) -> Inputs:
    return {name: inputs.get(name) for name in names}


def tokens_or_embeddings(table: nn.Module, inputs: Inputs) -> Tensor:
    x: Tensor = table(inputs["input_ids"]) if "input_ids" in inputs else inputs["inputs_embeds"]
    return x


def wave(trunk: Any, *shape: int) -> Tensor:
    """An example that takes nothing from the random generator."""
    values = torch.arange(torch.Size(shape).numel()).sin().view(shape)
    return values.to(next(trunk.parameters()))
