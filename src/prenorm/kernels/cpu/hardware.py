"""What this CPU can do. Read from its capabilities, never timed, so that results repeat."""

import platform
from collections.abc import Mapping
from typing import Any

import torch

from prenorm.kernels.cpu.native.target import Target

CAPABILITIES: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()


def has_any(*capabilities: str) -> bool:
    return any(CAPABILITIES.get(name) for name in capabilities)


def _target() -> Target | None:
    """As wide as torch's own kernels, so `ATEN_CPU_CAPABILITY` narrows both."""
    machine, level = platform.machine().lower(), torch.backends.cpu.get_cpu_capability()
    if machine in ("aarch64", "arm64"):
        return Target(("neon",))
    if machine not in ("x86_64", "amd64"):
        return None
    if level not in ("AVX2", "AVX512"):
        return Target(("sse2",))
    features, optional = ["avx2", "fma", "f16c"], {"avx_vnni": "avxvnni"}
    if level == "AVX512":
        features += ["avx512f", "avx512bw", "avx512dq", "avx512vl"]
        optional = {"avx512_vnni": "avx512vnni", "avx512_bf16": "avx512bf16"}
    return Target((*features, *(name for key, name in optional.items() if has_any(key))))


TARGET = _target()
MULTIPLIES_BFLOAT16 = bool(TARGET and TARGET.multiplies_bfloat16)


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether torch's libraries multiply this dtype on instructions that our kernels lack."""
    if TARGET is None or "neon" in TARGET.features:
        return True
    return has_any(*_MATRIX_UNITS.get(dtype, ()))


_MATRIX_UNITS = {
    torch.bfloat16: ("amx_bf16",),
    torch.float16: ("amx_fp16",),
    torch.int8: ("amx_int8",),
}


def has_fast_bf16() -> bool:
    return has_any("avx512_bf16", "amx_bf16", "bf16")


def has_fast_int8() -> bool:
    """Whether int8 products are summed in 32 bits by one instruction."""
    return has_any("avx512_vnni", "avx_vnni", "amx_int8", "dot")
