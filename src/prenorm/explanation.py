"""`explain`: which route a call takes, and why."""

from dataclasses import dataclass

from torch import Tensor, nn

from prenorm.backends.frozen import FrozenLinear
from prenorm.checks import check_input
from prenorm.encoder import Encoder
from prenorm.route import REFERENCE, Layer, choose


@dataclass(frozen=True)
class Explanation:
    """The route of one call. Print it."""

    backend: str
    """`"cpu"`, `"cuda"`, `"stock"` or `"reference"`."""
    packed: bool
    """Whether the norms and linear layers run on real tokens alone."""
    tokens: int
    real_tokens: int
    matmul: str
    attention: str
    reasons: tuple[str, ...]
    """Why this is not the fastest route. Empty if it is."""
    blocks: tuple["Explanation", ...] = ()
    """The route of each block, where an encoder has to call them one by one."""

    def __str__(self) -> str:
        layout = "packed" if self.packed else "padded"
        lines = [
            f"back end   {self.backend}",
            f"layout     {layout}: {self.real_tokens:,} of {self.tokens:,} tokens are real",
            f"matmul     {self.matmul}",
            f"attention  {self.attention}",
            *(f"slower     {reason}" for reason in self.reasons),
        ]
        for layer, block in enumerate(self.blocks):
            how = "; ".join(["packs for itself" if block.packed else "padded", *block.reasons])
            lines.append(f"block {layer:<4} {how}")
        return "\n".join(lines)

    __repr__ = __str__


def explain(module: nn.Module, x: Tensor, padding_mask: Tensor | None = None) -> Explanation:
    """The route that `module(x, padding_mask)` takes here, without running it.

    For a model that contains an encoder, a block or an attention, the first of these is explained,
    and `x` is its (B, T, D) input.
    """
    layer = _first_layer(module)
    if layer is None:
        raise TypeError(f"{type(module).__name__} holds no encoder, block or attention of prenorm")
    check_input(x, padding_mask, getattr(layer, "d_model", None))
    return _explain(layer, x, padding_mask, getattr(layer, "skip_padding", False))


def _first_layer(module: nn.Module) -> Layer | None:
    return next((child for child in module.modules() if isinstance(child, Layer)), None)


def _explain(layer: Layer, x: Tensor, mask: Tensor | None, skip_padding: bool) -> Explanation:
    backend, layout, obstacle, _ = choose(layer, x, mask, skip_padding)
    tokens = x.shape[:2].numel()
    real = tokens if mask is None or mask.is_meta else tokens - int(mask.sum())
    reasons = [reason for reason in (obstacle, backend.caveat) if reason]
    if real < tokens and not skip_padding:
        reasons.append("skip_padding=False asks for the padded positions too")
    blocks: tuple[Explanation, ...] = ()
    if isinstance(layer, Encoder) and obstacle and backend is not REFERENCE:
        inner = filter(None, map(_first_layer, layer.blocks))
        blocks = tuple(_explain(block, x, mask, skip_padding) for block in inner)
    heads = max(getattr(module, "num_heads", 1) for module in layer.modules())
    operators = backend.describe(x, layout, heads)
    if frozen := {m.description for m in layer.modules() if isinstance(m, FrozenLinear)}:
        operators["matmul"] = "frozen: " + ", ".join(sorted(frozen))
    return Explanation(
        backend.name,
        layout.packed,
        tokens,
        real,
        operators["matmul"],
        operators["attention"],
        tuple(reasons),
        blocks,
    )
