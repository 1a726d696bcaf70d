"""PyTorch's variable-length flash operators, for CPU tensors, with the demands of the real ones.

They are registered under the real schemas, so the dispatcher checks the arguments of each call.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F


def register():
    """Keep the result: the operators last as long as it does."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


def sequences(q, k, v, q_starts, k_starts, max_q, max_k, p, causal, state):
    """For each sequence: its rows of q and of k, its scores, and dropout's factors."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and len(q) and len(k) and 0 <= p < 1
    for x in (q, k, v):
        assert x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == x.data_ptr() % 16 == 0
    for starts, x, most in ((q_starts, q, max_q), (k_starts, k, max_k)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and len(starts) > 1
        assert starts[0] == 0 and starts[-1] == len(x) and starts.diff().max() <= most
    generator = torch.Generator().manual_seed(int(state[0]))
    for ends in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
        rows, columns = (slice(*pair) for pair in ends)
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[columns].float())
        scores *= q.shape[2] ** -0.5
        if causal:  # the last query is aligned with the last key
            later = torch.ones(scores.shape[1:]).triu(1 + scores.shape[2] - scores.shape[1])
            scores.masked_fill_(later.bool(), -math.inf)
        draws = torch.randint(256, scores.shape, generator=generator)
        yield rows, columns, scores, (draws <= math.floor((1 - p) * 255)) / (1 - p)


def forward(q, k, v, q_starts, k_starts, max_q, max_k, p, causal, _debug):
    state = (torch.randint(1 << 62, (2,)) if p else torch.zeros(2)).to(torch.uint64)
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, columns, scores, kept in sequences(
        q, k, v, q_starts, k_starts, max_q, max_k, p, causal, state
    ):
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(2) * kept, v[columns].float())
        lse[:, rows] = scores.logsumexp(2) if scores.shape[2] else math.inf
    return out, lse, state, state.new_empty(()), q.new_empty(0)


def backward(grad, q, k, v, out, lse, q_starts, k_starts, max_q, max_k, p, causal, state, _unused):
    assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    for rows, columns, scores, kept in sequences(
        q, k, v, q_starts, k_starts, max_q, max_k, p, causal, state
    ):
        probs, slope = (scores - lse[:, rows, None]).exp(), grad[rows].float()
        grad_v[columns] = torch.einsum("hqk,qhd->khd", probs * kept, slope)
        grad_probs = torch.einsum("qhd,khd->hqk", slope, v[columns].float()) * kept
        mean = (slope * out[rows]).sum(2).T[:, :, None]
        grad_scores = probs * (grad_probs - mean) * q.shape[2] ** -0.5
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, k[columns].float())
        grad_k[columns] = torch.einsum("hqk,qhd->khd", grad_scores, q[rows].float())
    return grad_q, grad_k, grad_v


def sdpa_flash(q, k, v, dropout_p, *, scale):
    """For the padded batch. The real operator checks the arguments, on meta tensors."""
    metas = (x.to("meta") for x in (q, k, v))
    torch.ops.aten._scaled_dot_product_flash_attention(*metas, dropout_p, scale=scale)
    return (F.scaled_dot_product_attention(q, k, v, None, dropout_p, scale=scale),)


def sdpa_efficient(q, k, v, bias, keep_lse, dropout_p, *, scale):
    metas = (None if x is None else x.to("meta") for x in (q, k, v, bias))
    torch.ops.aten._scaled_dot_product_efficient_attention(*metas, keep_lse, dropout_p, scale=scale)
    if bias is not None:
        assert bias.dtype == q.dtype and bias.shape == (*q.shape[:3], k.shape[2])
        assert bias.stride(3) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:3])
    out = F.scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=scale)
    assert keep_lse == out.requires_grad
    return (out,)
