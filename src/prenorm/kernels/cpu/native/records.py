"""The arguments of each kernel. In memory, every field is one 64-bit word."""

from typing import NamedTuple

FLOAT32, BFLOAT16, FLOAT16, BYTE = range(4)  # the dtypes of a matrix
IDENTITY, GELU, GELU_TANH, SILU, RELU, ROUGH_GELU, QUICK_GELU = range(7)  # activations
LAYER_NORM, RMS_NORM, SCALE_ONLY = range(3)

NORM_ROWS = 32  # tokens whose share of a norm's weight gradients is summed in one row
FAR = 1 << 24  # an open side of a window. Positions below it are exact in float32.


class Matrix(NamedTuple):
    """Row-major. It reads as zeros outside its bounds, and nothing is written there.

    The default is an absent operand.
    """

    address: int = 0
    rows: int = 0
    columns: int = 0
    stride: int = 0
    """Bytes from one row to the next."""
    dtype: int = FLOAT32


class Dropout(NamedTuple):
    seed: int = 0
    """The address of a 64-bit number."""
    p: float = 0.0


class Epilogue(NamedTuple):
    """What happens to a value y on its way into `out`, in this order."""

    out: Matrix
    bias: Matrix = Matrix()
    preactivation: Matrix = Matrix()
    """Where y is saved for the backward pass."""
    activation: int = IDENTITY
    slope_at: Matrix = Matrix()
    """In the backward pass, y is not activated, but multiplied by the activation's slope here."""
    factor: Matrix = Matrix()
    dropout: Dropout = Dropout()
    residual: Matrix = Matrix()


class Pointwise(NamedTuple):
    x: Matrix
    epilogue: Epilogue


class Product(NamedTuple):
    """epilogue(a b)."""

    a: Matrix
    b: Matrix
    epilogue: Epilogue
    operands: int = FLOAT32
    """The dtype in which they are multiplied: FLOAT32 or BFLOAT16."""
    a_transposed: int = False
    b_transposed: int = False


class ColumnSums(NamedTuple):
    x: Matrix
    out: Matrix


class Norm(NamedTuple):
    """weight * normalize(x) + bias, over each run of `size` columns. The default is no norm."""

    x: Matrix = Matrix()
    out: Matrix = Matrix()
    weight: Matrix = Matrix()
    bias: Matrix = Matrix()
    size: int = 0
    kind: int = LAYER_NORM
    eps: float = 0.0


class Linear(NamedTuple):
    """epilogue(norm(x) weight^T)."""

    x: Matrix
    weight: Matrix
    """In the dtype of the operands, and in whole lanes."""
    epilogue: Epilogue
    operands: int
    """FLOAT32, BFLOAT16 or, if it is packed, BYTE."""
    packed: int
    """Whether the weight is in the tile's own panels, one under the other."""
    norm: Norm = Norm()
    """Over whole rows. Its `out` may be absent."""
    following: Matrix = Matrix()
    """The weight of the next linear layer, whose start is fetched at the end of this one."""


class NormBackward(NamedTuple):
    forward: Norm
    """With the gradient of its output for `out`."""
    grad_x: Matrix
    residual: Matrix
    """Another gradient of x, to add."""
    partial_sums: Matrix
    """For each NORM_ROWS tokens, the gradient of the weight and, beside it, that of the bias."""


class Tokens(NamedTuple):
    """A layout. The addresses are of int64, and 0 where every token is real."""

    batch: int
    length: int
    offsets: int
    indices: int


class Regroup(NamedTuple):
    """Copies the real tokens from `padded` to `packed`, or back with zeros at padding."""

    padded: Matrix
    packed: Matrix
    tokens: Tokens
    unpack: int


class Rotary(NamedTuple):
    x: Matrix
    out: Matrix
    table: Matrix
    """For each position, each turning channel's cosine, then the factor on its partner."""
    tokens: Tokens
    head_size: int
    interleaved: int
    direction: float
    """1, or -1 to turn back."""


class Planes(NamedTuple):
    """A (T, T) matrix for each sequence and head."""

    first: Matrix = Matrix()
    sequence_stride: int = 0
    head_stride: int = 0


class Maps(NamedTuple):
    planes: Planes = Planes()
    heads: int = 0
    """The address of the chosen heads' numbers, or 0 for all."""
    chosen: int = 0
    """How many are chosen."""
    average: int = False


class Attention(NamedTuple):
    """k and v hold real tokens alone. q and out hold those too, or every position."""

    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    statistics: Matrix
    """For each query and head: the largest score, and 1 over the sum of exp(score - largest).

    It may be absent.
    """
    queries: Tokens
    keys: Tokens
    heads: int
    group: int
    head_size: int
    scale: float
    before: int
    after: int
    mask: Planes
    bias: Planes
    position_bias: Matrix
    """(H, 2 T - 1): entry `T - 1 + query - key`."""
    dropout: Dropout
    operands: int
    """The dtype of its two products. The backward pass knows FLOAT32 alone."""


class AttentionMaps(NamedTuple):
    forward: Attention
    maps: Maps
    rows: int
    """The address of the chosen queries' positions, or 0 for all."""
    chosen_rows: int


class AttentionDeltas(NamedTuple):
    """For each query and head, the sum over the keys of probability * its gradient."""

    forward: Attention
    grad_out: Matrix
    grad_maps: Maps
    deltas: Matrix


class AttentionBackward(NamedTuple):
    given: AttentionDeltas
    grad_q: Matrix
    grad_k: Matrix
    grad_v: Matrix
    grad_bias: Planes
    grad_position_bias: Matrix
    """(B H, 2 T - 1), zeroed."""


KERNELS = (
    *(Linear, Product, Pointwise, ColumnSums, Norm, NormBackward, Regroup, Rotary),
    *(Attention, AttentionMaps, AttentionDeltas, AttentionBackward),
)


class Launch(NamedTuple):
    """One run of a program.

    A program is a table of five int64 a row, each of which stands for one word: `constant +
    factor * variables[index]`, with two such terms. A step is a row whose constant is its kernel's
    number and whose first factor is its number of words, followed by the rows of its record.
    """

    program: int
    steps: int
    variables: int
    counters: int
    """Zeroed int64: a row for all threads, then a row for each, with a column for each step."""
    counter_stride: int
    threads: int
    scratch: int
    scratch_bytes: int
    """For each thread."""


RECORD_BYTES = 2048  # at the start of a thread's scratch memory, for the record of the current step
PRODUCT_BYTES = 3 << 19
MOST_TOKENS = 192  # in one job of a linear layer
MOST_LANES = 64  # in a row of a tile, on any CPU
NORM_LINES = 3  # for a row, the weight and the bias


def line_bytes(columns: int) -> int:
    """Room for a row of float32 in whole cache lines, and one more against conflicts of sets."""
    return (columns + 31) // 16 * 64


def scratch_bytes(record: object) -> int:
    """What one thread needs for a step."""
    if isinstance(record, Linear):  # the norm's lines, a block of tokens, and the same transposed
        return PRODUCT_BYTES + (NORM_LINES + 2 * MOST_LANES) * line_bytes(record.x.columns)
    if isinstance(record, Norm):
        return NORM_LINES * line_bytes(record.size)
    if isinstance(record, Attention):
        return 4 * ((record.head_size + 32) * 2048 + (1 << 15))
    if isinstance(record, (NormBackward, AttentionMaps, AttentionDeltas, AttentionBackward)):
        return scratch_bytes(record[0])
    return PRODUCT_BYTES
