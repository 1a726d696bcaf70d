"""Vectors and masks for Numba. With `tiles`, this is all the LLVM that the kernels need.

Arithmetic is IEEE, except that a multiplication and an addition may fuse. Addresses are in bytes.
"""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .language import (
    FLAGS,
    FLOATS,
    INTS,
    LANES,
    TARGET,
    Builder,
    Integer,
    Mask,
    Number,
    Vector,
    implement,
    numba_type,
    primitive,
)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


class BFloat16(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat16)

    def __hash__(self) -> int:
        return 0


def call(b: Builder, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments, **flags)


def fetch(b: Builder, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def deposit(b: Builder, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def broadcast(b: Builder, scalar: Any) -> Any:
    kind = ir.VectorType(scalar.type, LANES)
    return b.shuffle_vector(b.insert_element(kind(None), scalar, I32(0)), kind(None), INTS(None))


def fetch_first(b: Builder, address: Any, count: Any) -> Any:
    """A vector of which only the first lanes are read. The rest are zeros."""
    arguments = b.inttoptr(address, F32.as_pointer()), I32(1), first(b, count), FLOATS(None)
    return call(b, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *arguments)


def swap_blocks(b: Builder, x: Any, y: Any, size: int) -> tuple[Any, Any]:
    """The odd blocks of `size` lanes in x change places with the even ones in y."""
    upper = INTS([LANES + lane - size if lane & size else lane for lane in range(LANES)])
    lower = INTS([LANES + lane if lane & size else lane + size for lane in range(LANES)])
    return b.shuffle_vector(x, y, upper), b.shuffle_vector(x, y, lower)


def _ints(value: int) -> Any:
    return INTS([value] * LANES)


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


# Arithmetic


@primitive
def full(b: Builder, value: Number) -> Vector:
    return broadcast(b, b.fptrunc(value, F32))


def _operator(name: Any, result: Any, emit: Any) -> None:
    """Between two vectors, or a vector and a number."""
    vector, number, returns = numba_type(Vector), numba_type(float), numba_type(result)
    implement(name, returns(vector, vector), emit)
    implement(name, returns(vector, number), lambda b, x, y: emit(b, x, full(b, y)))
    implement(name, returns(number, vector), lambda b, x, y: emit(b, full(b, x), y))


def _arithmetic(instruction: str, b: Builder, x: Any, y: Any) -> Any:
    return getattr(b, instruction)(x, y, flags=("contract",))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _emit = functools.partial(_arithmetic, _instruction)
        _operator(getattr(operator, _prefix + _name), Vector, _emit)
_operator(operator.lt, Mask, lambda b, x, y: b.fcmp_ordered("<", x, y))
_operator(operator.gt, Mask, lambda b, x, y: b.fcmp_ordered(">", x, y))


@primitive
def where(b: Builder, mask: Mask, x: Vector, y: Vector) -> Vector:
    return b.select(mask, x, y)


@primitive
def first(b: Builder, count: Integer) -> Mask:
    """True in the first `count` lanes."""
    return b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


@primitive
def absolute(b: Builder, x: Vector) -> Vector:
    return call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@primitive
def square_root(b: Builder, x: Number) -> Number:
    return call(b, "llvm.sqrt.f64", x.type, x)


@primitive
def total(b: Builder, x: Vector) -> Number:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return b.fpext(call(b, name, F32, F32(-0.0), x, fastmath=("reassoc",)), ir.DoubleType())


@primitive
def largest(b: Builder, x: Vector) -> Number:
    """For vectors without NaN."""
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return b.fpext(call(b, name, F32, x, fastmath=("nnan",)), ir.DoubleType())


@primitive
def swap_neighbours(b: Builder, x: Vector) -> Vector:
    return b.shuffle_vector(x, x, INTS([lane ^ 1 for lane in range(LANES)]))


ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which stands in its lowest bits


@primitive
def power_of_two(b: Builder, rounded: Vector) -> Vector:
    """2^n, from n + ROUNDER + 127."""
    return b.bitcast(b.shl(b.bitcast(rounded, INTS), _ints(23)), FLOATS)


@primitive
def hash_passes(b: Builder, key: Integer, counter: Integer, threshold: Integer) -> Mask:
    """For `counter` and the numbers after it: whether each one's hash reaches the threshold."""
    x = b.add(broadcast(b, b.trunc(counter, I32)), INTS(list(range(LANES))))
    x = b.xor(b.mul(x, _ints(0x9E3779B1)), broadcast(b, b.trunc(key, I32)))
    x = b.mul(x, _ints(0x85EBCA6B))
    x = b.mul(b.xor(x, b.lshr(x, _ints(15))), _ints(0xC2B2AE35))
    return b.icmp_unsigned(">=", x, broadcast(b, b.trunc(threshold, I32)))


# Memory


@primitive
def load(b: Builder, address: Integer) -> Vector:
    return fetch(b, address, FLOATS)


@primitive
def store(b: Builder, address: Integer, x: Vector) -> None:
    deposit(b, address, x)


@primitive
def load_bfloat16(b: Builder, address: Integer) -> Vector:
    return b.bitcast(b.shl(b.zext(fetch(b, address, _of(I16)), INTS), _ints(16)), FLOATS)


def _round_to_bfloat16(b: Builder, x: Any) -> Any:
    """To the nearest, and to even, in the low half of each lane."""
    if TARGET.multiplies_bfloat16:
        halves = call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", _of(BFloat16()), x)
        return b.zext(b.bitcast(halves, _of(I16)), INTS)
    bits = b.bitcast(x, INTS)
    half = b.add(b.and_(b.lshr(bits, _ints(16)), _ints(1)), _ints(0x7FFF))
    return b.select(
        b.fcmp_unordered("uno", x, x), _ints(0x7FC0), b.lshr(b.add(bits, half), _ints(16))
    )


@primitive
def store_bfloat16(b: Builder, address: Integer, x: Vector) -> None:
    deposit(b, address, b.trunc(_round_to_bfloat16(b, x), _of(I16)))


@primitive
def pair_bfloat16(b: Builder, low: Vector, high: Vector) -> Vector:
    """Two bf16 numbers in each lane."""
    if TARGET.multiplies_bfloat16:
        name, words = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(I16, 32)
        both = b.bitcast(call(b, name, ir.VectorType(BFloat16(), 32), high, low), words)
        order = ir.VectorType(I32, 32)([word // 2 + word % 2 * 16 for word in range(32)])
        return b.bitcast(b.shuffle_vector(both, both, order), FLOATS)
    high = b.shl(_round_to_bfloat16(b, high), _ints(16))
    return b.bitcast(b.or_(_round_to_bfloat16(b, low), high), FLOATS)


@primitive
def load_float16(b: Builder, address: Integer) -> Vector:
    return (
        b.fpext(fetch(b, address, _of(ir.HalfType())), FLOATS)
        if TARGET.has_float16
        else FLOATS(None)
    )


@primitive
def store_float16(b: Builder, address: Integer, x: Vector) -> None:
    if TARGET.has_float16:
        deposit(b, address, b.fptrunc(x, _of(ir.HalfType())))


@primitive
def load_bytes(b: Builder, address: Integer) -> Vector:
    return b.uitofp(fetch(b, address, _of(I8)), FLOATS)


@primitive
def store_bytes(b: Builder, address: Integer, x: Vector) -> None:
    """Rounds numbers from 0 to 255."""
    deposit(b, address, b.trunc(b.bitcast(b.fadd(x, FLOATS([ROUNDER] * LANES)), INTS), _of(I8)))


@primitive
def copy_bytes(b: Builder, source: Integer, target: Integer, count: Integer) -> None:
    """At most one vector's worth."""
    source, target = (b.inttoptr(address, I8.as_pointer()) for address in (source, target))
    if LANES < 16:
        call(b, "llvm.memcpy.p0.p0.i64", ir.VoidType(), target, source, count, FLAGS.element(0))
        return
    octets = ir.VectorType(I8, 64)
    counts = b.insert_element(octets(None), b.trunc(count, I8), I32(0))
    counts = b.shuffle_vector(counts, counts, ir.VectorType(I32, 64)(None))
    mask = b.icmp_unsigned("<", octets(list(range(64))), counts)
    loaded = call(b, "llvm.masked.load.v64i8.p0", octets, source, I32(1), mask, octets(None))
    call(b, "llvm.masked.store.v64i8.p0", ir.VoidType(), loaded, target, I32(1), mask)


@primitive
def load_integer(b: Builder, array: Integer, index: Integer) -> Integer:
    return fetch(b, b.add(array, b.mul(index, I64(8))), I64)


@primitive
def store_integer(b: Builder, array: Integer, index: Integer, value: Integer) -> None:
    deposit(b, b.add(array, b.mul(index, I64(8))), value)


@primitive
def load_number(b: Builder, address: Integer) -> Number:
    return b.fpext(fetch(b, address, F32), ir.DoubleType())


@primitive
def store_number(b: Builder, address: Integer, value: Number) -> None:
    deposit(b, address, b.fptrunc(value, F32))


@primitive
def prefetch(b: Builder, address: Integer) -> None:
    """Into the L2 cache. Any address is safe."""
    line = b.inttoptr(address, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@primitive
def stack_square(b: Builder) -> Integer:
    """The address of LANES vectors on the stack."""
    return b.ptrtoint(cgutils.alloca_once(b, ir.ArrayType(FLOATS, LANES)), I64)


@primitive
def transpose_square(
    b: Builder,
    source: Integer,
    source_stride: Integer,
    last: Integer,
    target: Integer,
    stride: Integer,
) -> None:
    """LANES x LANES lanes of 32 bits, of which rows after the `last` are taken as zeros.

    Each round swaps the blocks beside the diagonal.
    """
    zeros = b.ptrtoint(
        cgutils.global_constant(b, b.module.get_unique_name("zeros"), FLOATS(None)), I64
    )
    places = [b.add(source, b.mul(source_stride, I64(i))) for i in range(LANES)]
    rows = [
        fetch(b, b.select(b.icmp_signed("<", last, I64(i)), zeros, place), FLOATS)
        for i, place in enumerate(places)
    ]
    for size in (1 << level for level in range(LANES.bit_length() - 1)):
        for i in (i for i in range(LANES) if not i & size):
            rows[i], rows[i + size] = swap_blocks(b, rows[i], rows[i + size], size)
    for i, row in enumerate(rows):
        deposit(b, b.add(target, b.mul(stride, I64(i))), row)


# Threads


@primitive
def add_atomically(b: Builder, counter: Integer, amount: Integer) -> Integer:
    """Returns the count before it."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), amount, "acq_rel")


@primitive
def load_atomically(b: Builder, counter: Integer) -> Integer:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@primitive
def pause(b: Builder) -> None:
    if "neon" not in TARGET.features:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def yield_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


@primitive
def thread_number(b: Builder) -> Integer:
    return b.sext(call(b, "omp_get_thread_num", I32), I64)
