"""From what a tokenizer or processor returns to tokens (B, T, D) and their padding mask.

The layers are those of `transformers`. The keywords of a function are all that its family accepts.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

Embedded = tuple[Tensor, Tensor | None]


def segmented_text(
    trunk: Any,
    *,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
) -> Embedded:
    _check_one(input_ids, inputs_embeds)
    x = trunk.embeddings(input_ids, token_type_ids=token_type_ids, inputs_embeds=inputs_embeds)
    return x, _padding(attention_mask, x)


def text(
    trunk: Any,
    *,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
) -> Embedded:
    """For models without segment embeddings, whose tokenizers may return segments all the same."""
    _check_one(input_ids, inputs_embeds)
    x = trunk.embeddings(input_ids, inputs_embeds=inputs_embeds)
    return x, _padding(attention_mask, x)


def protein(trunk: Any, *, input_ids: Tensor, attention_mask: Tensor | None = None) -> Embedded:
    padding_mask = _padding(attention_mask, input_ids)
    # ESM scales each sequence by its share of masked residues, so it needs the real lengths.
    return trunk.embeddings(input_ids, attention_mask=attention_mask), padding_mask


def fixed_size_image(
    trunk: Any,
    *,
    pixel_values: Tensor,
    bool_masked_pos: Tensor | None = None,
    interpolate_pos_encoding: bool = False,
) -> Embedded:
    pixels = pixel_values.to(trunk.embeddings.cls_token.dtype)
    return trunk.embeddings(pixels, bool_masked_pos, interpolate_pos_encoding), None


def image(trunk: Any, *, pixel_values: Tensor, bool_masked_pos: Tensor | None = None) -> Embedded:
    return trunk.embeddings(pixel_values, bool_masked_pos), None


def speech(
    trunk: Any,
    *,
    input_features: Tensor,
    attention_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
) -> Embedded:
    """Whisper was trained to attend to silence, so `attention_mask` has no effect on it."""
    positions = trunk.embed_positions.weight
    expected = trunk.num_mel_bins, 2 * positions.shape[0]
    if input_features.shape[1:] != expected:
        raise ValueError(
            f"input_features must be (B, {expected[0]}, {expected[1]}), as the processor pads "
            f"them; got {tuple(input_features.shape)}. To skip the silence, pass "
            "`padding_mask=attention_mask[:, ::2] == 0`."
        )
    x = F.gelu(trunk.conv2(F.gelu(trunk.conv1(input_features.to(positions.dtype)))))
    # The sum takes the layout of its first term, and the blocks want channels last.
    return F.dropout(positions + x.mT, trunk.dropout, trunk.training), padding_mask


def _check_one(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> None:
    if (input_ids is None) == (inputs_embeds is None):
        raise TypeError("pass exactly one of input_ids and inputs_embeds")


def _padding(attention_mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    if attention_mask is None:
        return None
    if attention_mask.shape != tokens.shape[:2]:
        raise ValueError(
            f"attention_mask must be (B, T) = {tuple(tokens.shape[:2])}, 1 at real tokens; "
            f"got {tuple(attention_mask.shape)}"
        )
    return attention_mask == 0
