"""Functions of one vector: exp, the activations and their slopes, and dropout. NaN stays NaN."""

import math
from typing import NamedTuple

from .language import Vector, inline
from .records import GELU, GELU_TANH, QUICK_GELU, RELU, ROUGH_GELU, SILU, Dropout
from .vectors import ROUNDER, absolute, full, hash_passes, load_integer, power_of_two, where

_LOG_2_HIGH = 355 / 512  # so few bits that its multiples are exact
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_LOG2_E = 1 / math.log(2)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


@inline
def exp(x: Vector) -> Vector:
    """For x <= 0, as 2^n e^r. The polynomial is a minimax fit of e^r, good to 3e-9."""
    rounded = x * _LOG2_E + (ROUNDER + 127)
    n = rounded - (ROUNDER + 127)
    r = x - n * _LOG_2_HIGH - n * _LOG_2_LOW
    p = ((r * 0.001381453144 + 0.008368713068) * r + 0.04166838867) * r + 0.1666652067
    p = ((p * r + 0.4999999345) * r + 1.0) * r + 1.0
    return where(x < -87.0, full(0), p * power_of_two(rounded))


@inline
def rough_exp(x: Vector) -> Vector:
    """For x <= 0 and a result in bf16: good to 1e-4."""
    x = where(x < -127 / _LOG2_E, full(-127 / _LOG2_E), x)  # 2^-127 comes out as 0
    rounded = x * _LOG2_E + (ROUNDER + 127)
    r = x * _LOG2_E - (rounded - (ROUNDER + 127))
    return (((r * 0.05500898 + 0.24221097) * r + 0.69328292) * r + 1.0) * power_of_two(rounded)


@inline
def _rough_gelu(x: Vector) -> Vector:
    """For a result in bf16. Good to 1.3e-4, with a minimax fit of the CDF from -4 to 4."""
    x = where(x < -4.0, x - x - 4.0, x)  # -inf becomes NaN, as in the exact one
    t = where(x > 4.0, full(4), x)
    u = t * t
    p = ((u * -4.37688942e-10 + 5.05082044e-8) * u - 2.30951639e-6) * u + 5.73927444e-5
    p = (((p * u - 8.827603e-4) * u + 9.03959819e-3) * u - 0.065063784) * u + 0.398186335
    return x * (p * t + 0.5)


@inline
def _normal_cdf(x: Vector, bell: Vector) -> Vector:
    """`bell` is exp(-x^2 / 2). The polynomial is a minimax fit of the tail, good to 4e-9."""
    t = 1.0 / (absolute(x) * 0.276 + 1.0)
    p = ((t * -0.1134519196 + 0.4408139317) * t - 0.3138599393) * t + 0.3221521734
    tail = ((p * t + 0.0467212732) * t + 0.1176244767) * t * bell
    return where(x < 0.0, tail, 1.0 - tail)


@inline
def _sigmoid(x: Vector) -> Vector:
    small = exp(0.0 - absolute(x))
    return where(x < 0.0, small, full(1)) / (small + 1.0)


@inline
def activate(kind: int, x: Vector) -> Vector:
    if kind == GELU:
        return x * _normal_cdf(x, exp(x * x * -0.5))
    if kind == ROUGH_GELU:
        return _rough_gelu(x)
    if kind == RELU:
        return where(x < 0.0, full(0), x)
    if kind == QUICK_GELU:
        return x * _sigmoid(x * 1.702)
    # With a tanh, GELU is x times the sigmoid of a cubic.
    return x * _sigmoid(x if kind == SILU else (x * x * 0.044715 + 1.0) * x * (4 * _NORMAL_PEAK))


@inline
def times_slope(kind: int, x: Vector, grad: Vector) -> Vector:
    """`grad` times the derivative of the activation at x."""
    if kind == GELU:
        bell = exp(x * x * -0.5)
        return grad * (_normal_cdf(x, bell) + x * bell * _NORMAL_PEAK)
    if kind == RELU:
        return where(x > 0.0, grad, full(0))
    inner, inner_slope = x, full(1)
    if kind == GELU_TANH:
        inner = (x * x * 0.044715 + 1.0) * x * (4 * _NORMAL_PEAK)
        inner_slope = (x * x * (3 * 0.044715) + 1.0) * (4 * _NORMAL_PEAK)
    if kind == QUICK_GELU:
        inner, inner_slope = x * 1.702, full(1.702)
    gate = _sigmoid(inner)
    return grad * (gate + x * gate * _sigmoid(0.0 - inner) * inner_slope)  # 1 - gate would cancel


class Coins(NamedTuple):
    """Dropout's draws: a hash of the seed and of each element's row and column.

    So the backward pass redraws them, and they do not depend on how threads share the work.
    """

    seed: int
    threshold: int
    survivors: float
    """The factor on what is kept."""


@inline
def _mix(x: int) -> int:
    """A 64-bit hash. Products wrap around."""
    x = (x ^ ((x >> 31) & 0x1FFFFFFFF)) * 0x5851F42D4C957F2D
    x = (x ^ ((x >> 29) & 0x7FFFFFFFF)) * 0x2545F4914F6CDD1D
    return x ^ ((x >> 32) & 0xFFFFFFFF)


@inline
def coins_of(dropout: Dropout, stream: int) -> Coins:
    """Independent draws for each `stream`."""
    if dropout.p == 0:
        return Coins(0, 0, 1.0)
    seed, threshold = _mix(load_integer(dropout.seed, 0) + stream), int(dropout.p * 0xFFFFFFFF)
    return Coins(seed, threshold, 1 / (1 - dropout.p) if dropout.p < 1 else 0.0)


@inline
def dropout_factors(coins: Coins, row: int, column: int) -> Vector:
    kept = hash_passes(_mix(coins.seed + row), column, coins.threshold)
    return where(kept, full(coins.survivors), full(0))
