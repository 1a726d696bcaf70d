"""Vision Transformers, and both towers of CLIP and SigLIP."""

from typing import Any

import torch
from torch import Tensor

from prenorm.acceleration.family import Steps
from prenorm.acceleration.forwards import Inputs
from prenorm.pretrained.families.base import Table, TextTable, only, wave
from prenorm.window import Window

Fields = dict[str, Tensor | None]


class ImageTable(Table):
    inputs: tuple[str, ...] = "pixel_values", "interpolate_pos_encoding"
    ties_last_state = False

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        pixels = inputs["pixel_values"].to(next(trunk.embeddings.parameters()).dtype)
        x: Tensor = trunk.embeddings(pixels, **only(inputs, *self.inputs[1:]))
        return x

    def example(self, trunk: Any) -> Inputs:
        size = trunk.config.image_size
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": wave(trunk, 1, trunk.config.num_channels, *sides)}


class ViT(ImageTable):
    layers, final_norm = "layers", "layernorm"
    attention, dropout = "attention", "attention_dropout"
    qkv = "attention.q_proj", "attention.k_proj", "attention.v_proj"
    out: Steps = "attention.o_proj", "dropout"
    norm1, norm2 = "layernorm_before", "layernorm_after"
    ffn: Steps = "mlp.fc1", "mlp.activation_fn", "mlp.fc2", "dropout"
    off = ("attention.is_causal",)
    plain_heads = True
    inputs = *ImageTable.inputs, "bool_masked_pos"

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        pooled = None if trunk.pooler is None else trunk.pooler(hidden)
        return {"last_hidden_state": hidden, "pooler_output": pooled}


class Dinov2(ViT):
    layers = "encoder.layer"
    out = "attention.o_proj", "layer_scale1", "drop_path"
    norm1, norm2 = "norm1", "norm2"
    ffn = "mlp.fc1", "mlp.activation_fn", "mlp.fc2", "layer_scale2", "drop_path"
    inputs = "pixel_values", "bool_masked_pos"

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        return {"last_hidden_state": hidden, "pooler_output": hidden[:, 0]}

    def has_pooler(self, trunk: Any) -> bool:
        return True

    def example(self, trunk: Any) -> Inputs:
        patch = trunk.embeddings.patch_embeddings.patch_size  # it takes images of any size
        return {"pixel_values": wave(trunk, 1, trunk.config.num_channels, *(3 * n for n in patch))}


class GatedDinov2(Dinov2):
    ffn = "mlp.gate_proj", "mlp.act_fn", "mlp.down_proj", "layer_scale2", "drop_path"
    up = "mlp.up_proj"

    def fits(self, trunk: Any) -> bool:
        return bool(trunk.config.use_swiglu_ffn)


class Tower(Table):
    layers = "encoder.layers"
    attention, scale = "self_attn", "scale"
    qkv = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    out = ("self_attn.out_proj",)
    norm1, norm2 = "layer_norm1", "layer_norm2"
    ffn = "mlp.fc1", "mlp.activation_fn", "mlp.fc2"
    off = ("self_attn.is_causal",)
    ties_last_state = False


class TextTower(Tower, TextTable):
    final_norm = "final_layer_norm"
    inputs = "input_ids", "position_ids", "attention_mask"

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x: Tensor = trunk.embeddings(**only(inputs, "input_ids", "position_ids"))
        return x


class ClipText(TextTower):
    def refuses(self, trunk: Any) -> str | None:
        unusual = getattr(trunk.config, "is_causal", None) is False
        return "config.is_causal is off" if unusual else super().refuses(trunk)

    def window_of(self, trunk: Any, layer: Any, number: int) -> Window:
        return Window.causal()

    def pooled(self, trunk: Any, inputs: Inputs) -> Tensor:
        """The end of each text. The first checkpoints give 2 for its id, and mean the highest."""
        ids: Tensor = inputs["input_ids"]
        return (ids if trunk.eos_token_id == 2 else ids == trunk.eos_token_id).int().argmax(1)

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        rows = torch.arange(hidden.shape[0], device=hidden.device)
        ends = self.pooled(trunk, inputs).to(hidden.device)
        return {"last_hidden_state": hidden, "pooler_output": hidden[rows, ends]}


class SiglipText(TextTower):
    def pooled(self, trunk: Any, inputs: Inputs) -> int:
        return -1

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        return {"last_hidden_state": hidden, "pooler_output": trunk.head(hidden[:, -1])}


class SiglipVision(Tower, ImageTable):
    final_norm: str | None = "post_layernorm"

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        pooled = trunk.head(hidden) if trunk.use_head else None
        return {"last_hidden_state": hidden, "pooler_output": pooled}


class ClipVision(SiglipVision):
    final_norm = None

    def embed(self, trunk: Any, inputs: Inputs) -> Tensor:
        x: Tensor = trunk.pre_layrnorm(super().embed(trunk, inputs))
        return x

    def finish(self, trunk: Any, hidden: Tensor, inputs: Inputs) -> Fields:
        return {"last_hidden_state": hidden, "pooler_output": trunk.post_layernorm(hidden[:, 0])}
