"""What the caller asked of an encoder, a block or an attention, beside the input itself."""

from typing import NamedTuple

from torch import Tensor

from prenorm.maps.selection import Select


class Request(NamedTuple):
    """The keywords of a call, under their public names."""

    need_weights: bool | Select = False
    head_mask: Tensor | None = None
    attn_mask: Tensor | None = None
    attn_bias: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The keywords that were given a tensor."""
        pairs = zip(self._fields, self, strict=True)
        return {name: value for name, value in pairs if isinstance(value, Tensor)}
