"""The same encoder as people write it in PyTorch today. Each takes its weights from ours."""

import copy

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm import Encoder, Window


class TextbookBlock(nn.Module):
    """With the softmax written out, or on `scaled_dot_product_attention`, which gives no maps."""

    def __init__(self, block: nn.Module, sdpa: bool) -> None:
        super().__init__()
        block = copy.deepcopy(block)
        self.norm1, self.norm2, self.ffn = block.norm1, block.norm2, block.ffn
        self.qkv, self.out = block.attn.qkv, block.attn.out
        self.heads, self.dropout, self.sdpa = block.num_heads, block.attn.dropout, sdpa
        self.rotary, self.window = block.attn.rotary, block.attn.window

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = None if mask is None else mask[:, None, None, :]
        if self.rotary:
            q, k = (self.rotary(part.transpose(1, 2)).transpose(1, 2) for part in (q, k))
        causal = self.sdpa and mask is None and self.window == Window.causal()
        if self.window and not causal:
            far = self.window.hides(*torch.arange(x.shape[1], device=x.device).expand(2, -1))
            hidden = far if hidden is None else hidden | far
        p, weights = self.dropout if self.training else 0.0, None
        if self.sdpa:
            a = F.scaled_dot_product_attention(
                q, k, v, None if hidden is None else ~hidden, p, causal
            )
        else:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            weights = (
                scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
            ).softmax(-1)
            a = F.dropout(weights, p) @ v
        x = x + self.out(a.transpose(1, 2).flatten(2))
        return x + self.ffn(self.norm2(x)), weights


class Textbook(nn.Module):
    def __init__(self, encoder: Encoder, *, sdpa: bool = False, maps: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TextbookBlock(block, sdpa) for block in encoder.blocks)
        self.norm, self.maps = copy.deepcopy(encoder.norm), maps

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, list | None]:
        maps = []
        for block in self.blocks:
            x, weights = block(x, mask)
            if self.maps:
                maps.append(weights.detach())  # else a compiled backward adds up zeros for them
        return self.norm(x), maps or None


class TorchEncoder(nn.Module):
    """`nn.TransformerEncoder`, less the dropout after the attention that our block lacks."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        first = encoder.blocks[0]
        weight = first.ffn[0].weight
        layer = nn.TransformerEncoderLayer(
            first.d_model,
            first.num_heads,
            len(weight),
            first.attn.dropout,
            "gelu",
            batch_first=True,
            norm_first=True,
            device=weight.device,
            dtype=weight.dtype,
        )
        layer.dropout1.p = 0.0
        norm = copy.deepcopy(encoder.norm)
        self.encoder = nn.TransformerEncoder(layer, len(encoder.blocks), norm, False)
        for theirs, ours in zip(self.encoder.layers, copy.deepcopy(encoder.blocks), strict=True):
            attn = theirs.self_attn
            attn.in_proj_weight, attn.in_proj_bias = ours.attn.qkv.weight, ours.attn.qkv.bias
            attn.out_proj.load_state_dict(ours.attn.out.state_dict())
            theirs.linear1, theirs.linear2 = ours.ffn[0], ours.ffn[3]
            theirs.norm1, theirs.norm2 = ours.norm1, ours.norm2

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
        return self.encoder(x, src_key_padding_mask=mask), None


def eager_peers(encoder: Encoder, maps: bool) -> dict[str, nn.Module]:
    peers = {"textbook": Textbook(encoder, maps=maps)}
    if not maps:
        peers |= {
            "SDPA": Textbook(encoder, sdpa=True),
            "nn.TransformerEncoder": TorchEncoder(encoder),
        }
    return {name: peer.train(encoder.training) for name, peer in peers.items()}


class Compiled(nn.Module):
    """`torch.compile`, with settings that hold while it traces: as `options`, freezing is lost."""

    def __init__(self, peer: nn.Module, dynamic: bool, **settings: bool) -> None:
        super().__init__()
        self.peer, self.settings = torch.compile(peer, dynamic=dynamic), settings

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple:
        if not self.settings:
            return self.peer(x, mask)
        settings, self.settings = self.settings, {}
        with torch._inductor.config.patch(settings):
            return self.peer(x, mask)


def compiled_peers(encoder: Encoder, maps: bool) -> dict[str, nn.Module]:
    """In inference the weights are frozen, which prepacks them.

    On a CPU that is for oneDNN if shapes are dynamic, and else for MKL or an autotuned kernel.
    Which of these wins depends on the CPU, so both run.
    """
    torch.compiler.reset()  # past its limit of recompiles, dynamo would run the peers eagerly
    on_gpu, training = next(encoder.parameters()).is_cuda, encoder.training
    peers = {}
    for name in ["textbook"] if maps else ["textbook", "SDPA"]:
        peer = Textbook(encoder, sdpa=name == "SDPA", maps=maps).train(training)
        tune = on_gpu or (not training and (maps or name == "SDPA"))
        if training or tune:
            peers[f"{name}, compiled"] = Compiled(
                peer, False, freezing=not training, max_autotune=tune
            )
        if not training and not on_gpu:
            peers[f"{name}, compiled dynamic"] = Compiled(copy.deepcopy(peer), True, freezing=True)
    if on_gpu and not maps:
        from benchmarks.gpu_peers import Nested, PackedByHand

        packed = {"nested, compiled": Nested, "packed by hand, compiled": PackedByHand}
        peers |= {name: peer(encoder).train(training) for name, peer in packed.items()}
    return peers
