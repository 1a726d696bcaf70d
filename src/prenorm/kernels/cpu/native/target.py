"""The instruction set that the kernels are compiled for."""

from typing import NamedTuple

ENTRY = "prenorm_work"  # the one function that the object file exports
ENVIRONMENT = "PRENORM_TARGET"  # carries the features to the compiling process


class Target(NamedTuple):
    features: tuple[str, ...]
    """As LLVM names them."""

    @property
    def lanes(self) -> int:
        """float32 numbers in a vector."""
        return 16 if "avx512f" in self.features else 8 if "avx2" in self.features else 4

    @property
    def tile_vectors(self) -> int:
        """A tile of six rows has this many vectors in each, which fills most of the registers."""
        return 4 if {"avx512f", "neon"} & {*self.features} else 2

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes

    @property
    def has_float16(self) -> bool:
        """Whether it converts float16 by an instruction."""
        return bool({"f16c", "neon"} & {*self.features})

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def multiplies_int8(self) -> bool:
        return "avx2" in self.features

    @property
    def sums_int8_exactly(self) -> bool:
        """Without VNNI, pairs of int8 products are summed in 16 bits."""
        return bool({"avx512vnni", "avxvnni"} & {*self.features})
