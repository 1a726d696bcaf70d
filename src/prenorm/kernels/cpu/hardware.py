"""What this CPU is good at. Read from its capabilities, never timed, so that results repeat."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from prenorm.runtime import internals


@dataclass(frozen=True)
class Tuning:
    """From what size oneDNN's float32 matmul beats the stock one."""

    products: float = math.inf
    """The least number of multiply-adds, counting at least 32 rows: MKL runs few on one thread."""
    weights: float = math.inf
    """The least number of elements in the weight."""
    gradient_width: float = math.inf
    """For the weight's gradient, which pays for a transposition: the least width of the layer."""


STOCK = Tuning()
# On AMD, MKL keeps to AVX2. Zen 4 runs AVX-512 at half width, so oneDNN wins by its packing of
# large weights alone. Zen 5 runs it at full width, and oneDNN is twice as fast.
ZEN4 = Tuning(products=1 << 22, weights=1 << 16)
ZEN5 = Tuning(products=1 << 20, weights=1 << 13, gradient_width=768)

CAPABILITIES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()


def has_any(*capabilities: str) -> bool:
    return any(CAPABILITIES.get(name) for name in capabilities)


def choose(capabilities: Mapping[str, Any]) -> Tuning:
    amd = capabilities.get("sse4a")  # an extension that Intel never took up
    if not (amd and capabilities.get("avx512_f") and internals.onednn_linear):
        return STOCK
    return ZEN5 if capabilities.get("avx512_vp2intersect") else ZEN4


tuning = choose(CAPABILITIES)


def has_fast_bf16() -> bool:
    return has_any("avx512_bf16", "amx_bf16", "bf16")


def has_fast_int8() -> bool:
    """Whether int8 products are summed in 32 bits by one instruction."""
    return has_any("avx512_vnni", "avx_vnni", "amx_int8", "dot")
