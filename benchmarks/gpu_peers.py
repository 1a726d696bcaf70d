"""The two ways to skip padding on a GPU in PyTorch today. Each takes its weights from ours.

Both find the real tokens eagerly, with one sync, and compile the layers as one graph with a dynamic
token count. CUDA graphs are left out, as they would be recorded anew for every count.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prenorm import Encoder


class _Peer(nn.Module):
    """Only the stock children of the blocks are called, so nothing of prenorm's runs."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.blocks, self.norm = copy.deepcopy(encoder.blocks), copy.deepcopy(encoder.norm)
        self.train(encoder.training)
        options = {"fullgraph": True, "mode": "max-autotune-no-cudagraphs"}
        self.run_layers = torch.compile(self.layers, **options)
        self.run_packed = torch.compile(self.packed, **options)

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
        if mask is None:
            return self.run_layers(x, sdpa), None
        real = ~mask
        offsets = F.pad(real.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        index = real.flatten().nonzero().squeeze(1)
        torch._dynamo.maybe_mark_dynamic(index, 0)
        return self.run_packed(*self.prepare(x, index, offsets), index, x.shape), None

    def prepare(self, x: Tensor, index: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        """What has to happen outside the graph. The result is the first arguments of `packed`."""
        return x, offsets

    def layers(self, x: Tensor, attend) -> Tensor:
        for block in self.blocks:
            attn = block.attn
            heads = attn.num_heads, attn.d_model // attn.num_heads
            q, k, v = (part.unflatten(-1, heads) for part in attn.qkv(block.norm1(x)).chunk(3, -1))
            x = x + attn.out(attend(q, k, v, attn.dropout if self.training else 0.0).flatten(-2))
            x = x + block.ffn(block.norm2(x))
        return self.norm(x)


def sdpa(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """(B, T, H, d) thrice, dense or jagged."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=p).transpose(1, 2)


def unpack(tokens: Tensor, index: Tensor, shape: torch.Size) -> Tensor:
    return tokens.new_zeros(shape[0] * shape[1], shape[2]).index_copy(0, index, tokens).view(shape)


class Nested(_Peer):
    """Jagged nested tensors through every layer."""

    def prepare(self, x: Tensor, index: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        tokens = x.flatten(0, 1).index_select(0, index)
        # Without these bounds, attention would wait for the device to find them.
        bounds = {"min_seqlen": 1, "max_seqlen": x.shape[1]}
        return (torch.nested.nested_tensor_from_jagged(tokens, offsets, **bounds),)

    def packed(self, nested: Tensor, index: Tensor, shape: torch.Size) -> Tensor:
        return unpack(self.layers(nested, sdpa).values(), index, shape)


class PackedByHand(_Peer):
    """(N, D) through every layer, around the variable-length flash operator.

    Its public wrapper, `torch.nn.attention.varlen`, has no dropout.
    """

    def packed(self, x: Tensor, offsets: Tensor, index: Tensor, shape: torch.Size) -> Tensor:
        def flash(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
            return torch.ops.aten._flash_attention_forward(
                q, k, v, offsets, offsets, shape[1], shape[1], p, False, False
            )[0]

        return unpack(self.layers(x.flatten(0, 1)[index], flash), index, shape)
