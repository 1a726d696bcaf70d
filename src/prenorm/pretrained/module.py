"""The module that `load` and `convert` return."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from prenorm.encoder import Encoder
from prenorm.kernels.cpu import openmp
from prenorm.maps.selection import Select
from prenorm.pretrained.heads import mean
from prenorm.pretrained.table import Family


class Pretrained(nn.Module):
    """The embeddings of a `transformers` model, followed by our encoder.

    Attributes:
        encoder: the blocks and the final norm.
        shell: all else of the `transformers` model: embeddings, task head, decoder.
        origin: the folder on this disk that `load` read.
        files: the tokenizer, processor and pooling that it held then, for `save`.
        stamps: those of the checkpoints on disk that this model was read from or saved as.
        unread: the weights of a head that the checkpoint lacked, if no new head was asked for.
    """

    # Defaults stand here, as modules that 0.1.0 pickled lack these attributes.
    files: dict[str, bytes] | None = None
    stamps: frozenset[tuple[int, int] | None] = frozenset()
    unread: tuple[str, ...] = ()

    def __init__(self, shell: nn.Module, encoder: Encoder, family: Family) -> None:
        super().__init__()
        self.shell: Any = shell
        self.encoder, self.family = encoder, family
        self.origin: str | None = None
        self.input_names = tuple(inspect.signature(family.embed).parameters)[1:]

    @property
    def config(self) -> Any:
        return self.shell.config

    def forward(
        self,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_features: Tensor | None = None,
        padding_mask: Tensor | None = None,
        need_weights: bool | Select = False,
        head_mask: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        """Return the hidden states (B, T, D), zero at padding, and each layer's maps or `None`.

        Pass what the checkpoint's tokenizer or processor returns; `input_names` lists all that the
        family takes. The usual ones are spelled out so that `dynamic_shapes` can name them.

        Args:
            padding_mask: for Whisper alone: (B, 1500), True at the positions to skip.
            need_weights: whether to return the maps, or a `Select` for part of them.
            head_mask: (L, H), a factor for the output of each head.
        """
        inputs = self._given(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            pixel_values=pixel_values,
            input_features=input_features,
            padding_mask=padding_mask,
            **others,
        )
        openmp.ask_only_for_what_is_granted()  # the embeddings' convolutions run on oneDNN
        x, padding_mask = self.family.embed(self.family.trunk_of(self.shell), **inputs)
        hidden, maps = self.encoder(x, padding_mask, need_weights=need_weights, head_mask=head_mask)
        return hidden, maps

    def head(self, hidden: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """The logits of the checkpoint's task head; without one, the output of its pooler.

        Args:
            hidden: (B, T, D). A head that works token by token also takes chosen tokens (N, D).
            padding_mask: (B, T), True at padding. By default, where `hidden` is all zeros.
        """
        name = type(self.shell).__name__
        steps = next((steps for end, steps in self.family.heads.items() if name.endswith(end)), ())
        if not steps or ("pooler" in steps and self.shell.pooler is None):
            raise ValueError(
                f"this {name} has no head that `head` can run. For a new classifier, load it with "
                "num_labels=; for one vector a sequence, use prenorm.pool; its own modules, a "
                "decoder among them, are in `.shell`."
            )
        modules = tuple(f"{step}." for step in steps if isinstance(step, str))
        if drawn := [key for key in self.unread if key.startswith(modules)]:
            raise ValueError(
                f"the checkpoint lacks {drawn[0]}, so this head is random. To train it as a new "
                f'one, load the checkpoint with architecture="{name}".'
            )
        spans = name.endswith("ForQuestionAnswering")
        if padding_mask is None:
            if not self.encoder.skip_padding and (spans or mean in steps):
                raise ValueError(
                    "with encoder.skip_padding off, the hidden states do not show where the "
                    "padding is: call head(hidden, attention_mask == 0)"
                )
            padding_mask = (hidden == 0).all(-1)
        x = hidden
        for step in steps:
            x = (
                self.shell.get_submodule(step)(x)
                if isinstance(step, str)
                else step(x, padding_mask)
            )
        if spans:  # a softmax runs along the sequence. -inf would make an empty one NaN.
            return x.masked_fill(padding_mask[..., None], torch.finfo(x.dtype).min)
        return x

    def _given(self, **inputs: Any) -> dict[str, Any]:
        given = {name: value for name, value in inputs.items() if value is not None}
        for name, value in given.items():
            if name not in self.input_names:
                raise TypeError(
                    f"the input {name} is not implemented; "
                    f"{self.config.model_type} takes {', '.join(self.input_names)}"
                )
            if not isinstance(value, (Tensor, bool)):
                raise TypeError(
                    f"{name} must be a tensor; got {type(value).__name__}. "
                    'Call the tokenizer or processor with return_tensors="pt".'
                )
        return given


class Moved(nn.Module):
    """Stands in the shell where the layers were, so that it cannot run without them unnoticed."""

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "the layers of the shell have moved to the prenorm encoder. Call the model itself, "
            "and give its hidden states to `head`, or to a decoder as encoder_outputs=. "
            "To save it, call prenorm.pretrained.save(model, folder)."
        )

    __iter__ = forward
