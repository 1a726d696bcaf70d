"""The module that `load` and `convert` return."""

from typing import Any

import torch
from torch import Tensor, nn

from prenorm.acceleration.state import State
from prenorm.acceleration.views import View
from prenorm.layer import ACCELERATED
from prenorm.maps.selection import Select
from prenorm.pooling import pool
from prenorm.pretrained import format1, tasks
from prenorm.pretrained.format1 import Moved  # noqa: F401  (where 0.1.0's pickles look for it)
from prenorm.pretrained.trunks import IGNORED, ModelForward
from prenorm.runtime import internals
from prenorm.runtime.request import Request

_FOR_SEQUENCES = "ForSequenceClassification", "ForImageClassification", "ForAudioClassification"
_FOR_TOKENS = "ForTokenClassification", "ForMaskedLM", "ForPreTraining", "ForQuestionAnswering"


class WithStates(tuple[Tensor, Any]):
    """`(hidden, maps)`, from a model that was loaded with `output_hidden_states=True`."""

    hidden_states: tuple[Tensor, ...]


class Pretrained(nn.Module):
    """An accelerated `transformers` model, called as our encoder is.

    Attributes:
        shell: that model.
        trunk: its part from the embeddings to the final norm.
        origin: the folder on this disk that `load` read.
        files: the tokenizer, processor and pooling that it held then, for `save`.
        stamps: those of the checkpoints on disk that this model was read from or saved as.
        unread: the weights of a head that the checkpoint lacked, if no new head was asked for.
    """

    trunk: nn.Module
    origin: str | None = None
    files: dict[str, bytes] | None = None
    stamps: frozenset[tuple[int, int] | None] = frozenset()
    unread: tuple[str, ...] = ()

    def __init__(self, shell: nn.Module, trunk: nn.Module) -> None:
        super().__init__()
        self.shell: Any = shell
        vars(self)["trunk"] = trunk  # no child: it is a part of the shell
        format1.accept_state_dicts(self)

    @property
    def config(self) -> Any:
        return self.shell.config

    @property
    def encoder(self) -> Any:
        """The layers and the final norm, as an `Encoder` that runs on the shell's own modules."""
        if own := internals.children_of(self).get("encoder"):  # pickled by 0.1.0
            return own
        view = self._forward().view
        view.state()
        return view

    @property
    def input_names(self) -> tuple[str, ...]:
        names = self._forward().table.inputs
        return (*names, "padding_mask") if "input_features" in names else names

    def _forward(self) -> ModelForward:
        forward: ModelForward | None = vars(self.trunk).get(ACCELERATED)
        if forward is None:
            raise RuntimeError(
                "this model has been restored: call `.shell`, or accelerate it again"
            )
        return forward

    def forward(
        self,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_features: Tensor | None = None,
        padding_mask: Tensor | None = None,
        need_weights: bool | Select | None = None,
        head_mask: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        """Return the hidden states (B, T, D), zero at padding, and each layer's maps or `None`.

        Pass what the checkpoint's tokenizer or processor returns; `input_names` lists all that the
        family takes. The usual ones are spelled out so that `dynamic_shapes` can name them.

        Args:
            padding_mask: for Whisper alone: (B, 1500), True at the positions to skip.
            need_weights: whether to return the maps, or a `Select` for part of them. By default,
                the configuration's `output_attentions`.
            head_mask: (L, H), a factor for the output of each head.
        """
        forward = self._forward()
        others.update(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            pixel_values=pixel_values,
            input_features=input_features,
            padding_mask=padding_mask,
        )
        inputs, view = self._checked(forward, others), forward.view
        with_maps, with_states = forward.outputs_configured()
        request = Request(with_maps if need_weights is None else need_weights, head_mask)
        encoder: Any = internals.children_of(self).get("encoder") or view  # one that 0.1.0 pickled
        state = view.state() if encoder is view else State()
        if state.refusal or internals.is_watched(self.trunk):
            return self._by_the_trunk(state.refusal or "it has a hook", inputs, request)

        padding = (
            forward.table.padding(self.trunk, inputs) if padding_mask is None else padding_mask
        )
        if encoder is view and internals.is_untouched(view):
            x = forward.embed(state, inputs, padding if view.skip_padding else None)
            out, maps, states = view.run(state, x, padding, view.skip_padding, request, with_states)
        else:
            x = forward.embed(state, inputs, None)
            out, maps = encoder(x, padding, need_weights=request.need_weights, head_mask=head_mask)
            states = encoder.hidden_states(x, padding, head_mask=head_mask) if with_states else None
        asked = maps if request.need_weights else None
        return (out, asked) if states is None else _with(forward.tied(states, out), out, asked)

    def _checked(self, forward: ModelForward, inputs: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in inputs.items() if value is not None}
        for name, value in given.items():
            if name not in forward.table.inputs and name not in (*IGNORED, *self.input_names):
                raise TypeError(
                    f"the input {name} is not implemented; {self.config.model_type} takes "
                    f"{', '.join(self.input_names)}. `model.shell` takes any."
                )
            if not isinstance(value, (Tensor, bool)):
                raise TypeError(
                    f"{name} must be a tensor; got {type(value).__name__}. "
                    'Call the tokenizer or processor with return_tensors="pt".'
                )
        augments = "input_features" in given and hasattr(self.shell.base_model, "decoder")
        if augments and self.training and self.config.apply_spec_augment:
            raise ValueError("apply_spec_augment acts only in a call of `model.shell`")
        if reason := forward.table.refuses_inputs(forward.module, given):
            raise ValueError(f"cannot run this call: {reason}")
        return given

    def _by_the_trunk(
        self, reason: str, inputs: dict[str, Any], request: Request
    ) -> tuple[Tensor, Any]:
        """Through the trunk's own call, which has no maps to choose from and no head mask."""
        forward = self._forward()
        views = [part for part in forward.view.modules() if isinstance(part, View)]
        plain = request.need_weights is False and request.head_mask is None
        if not plain or "padding_mask" in inputs or any(map(internals.is_watched, views)):
            raise RuntimeError(
                "need_weights, head_mask, padding_mask and hooks in `encoder` need prenorm's "
                f"blocks, which cannot run this {type(forward.module).__name__}: {reason}"
            )
        output = self.trunk(**inputs, return_dict=True)
        hidden, padding = output.last_hidden_state, forward.table.padding(self.trunk, inputs)
        if forward.view.skip_padding and padding is not None:
            hidden = hidden.masked_fill(padding[..., None], 0)
        states = output.hidden_states
        return (hidden, None) if states is None else _with(states, hidden, None)

    def head(self, hidden: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """The logits of the checkpoint's task head; without one, the output of its pooler.

        Args:
            hidden: (B, T, D). A head that works token by token also takes chosen tokens (N, D).
            padding_mask: (B, T), True at padding. By default, where `hidden` is all zeros.
        """
        name = self._check_head(hidden, padding_mask)
        if hidden.dim() == 2 and name.endswith(_FOR_TOKENS):
            return self.head(hidden[None], hidden.new_zeros(1, len(hidden), dtype=torch.bool))[0]
        padding = (hidden == 0).all(-1) if padding_mask is None else padding_mask
        if name.endswith("ForAudioClassification"):  # it takes a mean, and knows of no mask
            hidden = pool(hidden, padding)[:, None]
        elif not name.endswith(_FOR_TOKENS):  # it may read position 0: put a real token there
            order = padding.to(torch.uint8).argsort(dim=1, stable=True)
            hidden, padding = hidden.take_along_dim(order[..., None], 1), padding.gather(1, order)
        with tasks.given(hidden):
            output = self.shell(None, attention_mask=(~padding).long(), return_dict=True)
        if "start_logits" in output:
            return torch.stack([output.start_logits, output.end_logits], dim=-1)
        logits: Tensor = output.pooler_output if name.endswith("Model") else output[0]
        return logits

    def _check_head(self, hidden: Tensor, padding_mask: Tensor | None) -> str:
        forward, name = self._forward(), type(self.shell).__name__
        pools = self.shell is forward.module and forward.table.has_pooler(self.shell)
        if not (
            forward.table.plain_heads and (pools or name.endswith(_FOR_SEQUENCES + _FOR_TOKENS))
        ):
            raise ValueError(
                f"this {name} has no head that `head` can run. Call `model.shell` for all that the "
                "class computes; for a new classifier, load it with num_labels=; for one vector a "
                "sequence, use prenorm.pool."
            )
        if getattr(self.config, "use_weighted_layer_sum", False):
            raise ValueError("with use_weighted_layer_sum the head reads all layers: call `.shell`")
        unused = ["contact_head"] + ["pooler", "seq_relationship"] * name.endswith(_FOR_TOKENS)
        if drawn := [key for key in self.unread if not any(part in key for part in unused)]:
            raise ValueError(
                f"the checkpoint lacks {drawn[0]}, so this head is random. To train it as a new "
                f'one, load the checkpoint with architecture="{name}".'
            )
        means = getattr(self.config, "classifier_pooling", None) == "mean" or "Audio" in name
        needs_mask = name.endswith("Answering") or (means and name.endswith(_FOR_SEQUENCES))
        if needs_mask and padding_mask is None and not self.encoder.skip_padding:
            raise ValueError(
                "with encoder.skip_padding off, the hidden states do not show where the "
                "padding is: call head(hidden, attention_mask == 0)"
            )
        return name

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "encoder" and name not in internals.children_of(self):
            raise RuntimeError("`encoder` is a view of the layers in `model.shell`: change those")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "accepts_loss_kwargs":  # what a Trainer asks of each model that it is given
            raise TypeError(
                "from_pretrained could not read a Trainer's checkpoints of this module. "
                "Give the Trainer `model.shell`, which is accelerated and has the same weights."
            )
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "family" in state:
            format1.reopen(self)


def _with(states: Any, hidden: Tensor, maps: Any) -> WithStates:
    result = WithStates((hidden, maps))
    result.hidden_states = tuple(states)
    return result
