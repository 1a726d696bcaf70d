"""Whisper's encoder, and wav2vec2."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import modeling_outputs

from prenorm.acceleration.forwards import Inputs
from prenorm.pretrained.families.base import Table, padding_of, wave
from prenorm.pretrained.families.seq2seq import BartLayers


class Whisper(BartLayers):
    final_norm = "layer_norm"
    plain_heads = True
    inputs = "input_features", "attention_mask"  # it was trained to attend to silence, and does

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        features, count = inputs["input_features"], trunk.embed_positions.num_embeddings
        positions = trunk.embed_positions(torch.arange(count, device=features.device))
        x = F.gelu(trunk.conv2(F.gelu(trunk.conv1(features.to(positions.dtype)))))
        # The sum takes the layout of its first term, and the blocks want channels last.
        return F.dropout(positions + x.mT, trunk.dropout, trunk.training)

    def refuses_inputs(self, trunk: Any, inputs: Inputs) -> str | None:
        given, (bins, frames) = inputs.get("input_features"), self._shape(trunk)
        if given is not None and given.shape[1:] != (bins, frames):
            return f"input_features is {(*given.shape,)}, and not (B, {bins}, {frames})"
        return super().refuses_inputs(trunk, inputs)

    def example(self, trunk: Any) -> Inputs:
        return {"input_features": wave(trunk, 1, *self._shape(trunk))}

    def _shape(self, trunk: Any) -> tuple[int, int]:
        return trunk.num_mel_bins, 2 * trunk.config.max_source_positions


class Wav2Vec2(Table):
    layers, layerdrop = "encoder.layers", "config.layerdrop"
    pre_norm = False
    attention = "attention"
    qkv = "attention.q_proj", "attention.k_proj", "attention.v_proj"
    out = "attention.out_proj", "dropout"
    norm1, norm2 = "layer_norm", "final_layer_norm"
    ffn = tuple(
        f"feed_forward.{name}"
        for name in (
            *("intermediate_dense", "intermediate_act_fn", "intermediate_dropout"),
            *("output_dense", "output_dropout"),
        )
    )
    off = "attention.is_causal", "adapter_layer"
    output = modeling_outputs.Wav2Vec2BaseModelOutput
    ties_last_state = False
    inputs = "input_values", "attention_mask", "mask_time_indices"

    def padding(self, trunk: Any, inputs: Inputs) -> Tensor | None:
        return padding_of(self._real_frames(trunk, inputs))

    def _real_frames(self, trunk: Any, inputs: Inputs) -> Tensor | None:
        if (mask := inputs.get("attention_mask")) is None:
            return None
        frames = int(trunk._get_feat_extract_output_lengths(inputs["input_values"].shape[-1]))
        real: Tensor = trunk._get_feature_vector_attention_mask(frames, mask)
        return real

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        features, real = (
            trunk.feature_extractor(inputs["input_values"]),
            self._real_frames(trunk, inputs),
        )
        x, inputs["extract_features"] = trunk.feature_projection(features.mT)
        x = trunk._mask_hidden_states(x, inputs.get("mask_time_indices"), real)
        if real is not None:  # the positions come from a convolution, which reads the padding
            x = x.where(real[..., None], 0)
        x = x + trunk.encoder.pos_conv_embed(x)
        out: Tensor = trunk.encoder.dropout(x if self.pre_norm else trunk.encoder.layer_norm(x))
        return out

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> dict[str, Tensor | None]:
        return {"last_hidden_state": hidden, "extract_features": inputs["extract_features"]}

    def refuses(self, trunk: Any) -> str | None:
        if trunk.adapter is not None:
            return "it has an adapter"
        stable = ["Stable" in type(layer).__name__ for layer in self.layers_of(trunk)]
        if any(each != self.pre_norm for each in stable):
            return "a layer has its norms in another place than the configuration says"
        return super().refuses(trunk)

    def example(self, trunk: Any) -> Inputs:
        samples = 1
        for kernel, stride in zip(
            trunk.config.conv_kernel[::-1], trunk.config.conv_stride[::-1], strict=True
        ):
            samples = (samples - 1) * stride + kernel  # in the end, those of one frame
        return {"input_values": wave(trunk, 1, 8 * samples)}


class PreNormWav2Vec2(Wav2Vec2):
    final_norm, pre_norm = "encoder.layer_norm", True

    def fits(self, trunk: Any) -> bool:
        return bool(trunk.config.do_stable_layer_norm)
