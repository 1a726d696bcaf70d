"""`explain`: which route a call takes, and why."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prenorm.attention import MultiHeadSelfAttention
from prenorm.encoder import Encoder
from prenorm.kernels.cpu.packed import PackedLinear
from prenorm.layer import Layer, first_layer, views_in
from prenorm.runtime.call import Call
from prenorm.runtime.context import Declined, Intercepted, interception
from prenorm.serving.linear import FrozenLinear


@dataclass(frozen=True)
class Explanation:
    """The route of one call. Print it."""

    backend: str
    """`"cpu"`, `"cuda"`, `"stock"` or `"reference"`; `"own"` for a model's own code."""
    packed: bool
    """Whether the norms and linear layers run on real tokens alone."""
    tokens: int
    real_tokens: int
    matmul: str
    attention: str
    """The kernel that runs; several, if the layers differ."""
    reasons: tuple[str, ...]
    """Why this is not the fastest route. Empty if it is."""
    blocks: tuple["Explanation", ...] = ()
    """The route of each block, where an encoder has to call them one by one."""

    def __str__(self) -> str:
        if self.backend == "own":
            return f"back end   the model's own code\nslower     {self.reasons[0]}"
        layout = "packed" if self.packed else "padded"
        lines = [
            f"back end   {self.backend}",
            f"layout     {layout}: {self.real_tokens:,} of {self.tokens:,} tokens are real",
            f"matmul     {self.matmul}",
            f"attention  {self.attention}",
            *(f"slower     {reason}" for reason in self.reasons),
        ]
        for layer, block in enumerate(self.blocks):
            how = "; ".join(["packed" if block.packed else "padded", *block.reasons])
            lines.append(f"block {layer:<4} {how}")
        return "\n".join(lines)

    __repr__ = __str__


def explain(module: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """The route that `module(*args, **kwargs)` takes here, without running any block.

    A model that contains an encoder, a block or an attention runs until it calls the first of
    these. Instead of the model's arguments, that layer's (B, T, D) input may be given.
    """
    layer = first_layer(module) or next(iter(views_in(module)), None)
    if layer is None:
        raise TypeError(
            f"{type(module).__name__} holds no encoder, block or attention of prenorm, "
            "and is not accelerated"
        )
    first, problems = args[0] if args else kwargs.get("x"), []
    # The ways to read the arguments. The first that reaches a layer holds.
    readings = [] if layer is module else [functools.partial(module, *args, **kwargs)]
    if isinstance(first, Mapping) and len(args) == 1:  # a tokenizer's output
        readings.insert(0, functools.partial(module, **first, **kwargs))
    if layer is module or (isinstance(first, Tensor) and first.is_floating_point()):
        if isinstance(layer, MultiHeadSelfAttention) and "padding_mask" in kwargs:
            kwargs["key_padding_mask"] = kwargs.pop("padding_mask")
        readings.append(functools.partial(layer.forward, *args, **kwargs))
    for reading in readings:
        interception.note = None
        try:
            start = _intercept(reading)
        except Declined as declined:
            return Explanation("own", False, 0, 0, "the model's", "the model's", declined.args)
        except Exception as problem:
            problems.append(problem)
        else:
            return _explain(start, interception.note)
    raise problems[0]


def _intercept(function: Callable[..., object], *args: Any, **kwargs: Any) -> Intercepted:
    compiled = "torch._dynamo" in sys.modules
    interception.active = True
    try:
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            function(*args, **kwargs)
    except Intercepted as intercepted:
        return intercepted
    finally:
        interception.active = False
    raise ValueError("this call reaches no encoder, block or attention of prenorm")


def _explain(start: Intercepted, why_unskipped: str | None = None) -> Explanation:
    layer, call = start.layer, start.call
    route, layout = call.route, call.layout
    tokens = real = layout.batch * layout.length
    if layout.mask is not None and not layout.mask.is_meta:
        real -= int(layout.mask.sum())
    reasons = [route.why_padded, route.why_stock]
    if real < tokens and not layout.skip_padding:
        reasons.append(why_unskipped or "skip_padding=False asks for the padded positions too")
    kernels, blocks = [], []
    for kernel, refusals, block in _attentions(layer, call, start.x):
        kernels.append(kernel)
        reasons += refusals
        blocks += [block] if block else []
    frozen = {m.description for m in layer.modules() if isinstance(m, (FrozenLinear, PackedLinear))}
    return Explanation(
        backend=route.backend.name,
        packed=layout.packed,
        tokens=tokens,
        real_tokens=real,
        matmul="frozen: " + ", ".join(sorted(frozen)) if frozen else route.backend.matmul,
        attention="; ".join(dict.fromkeys(kernels)),
        reasons=tuple(dict.fromkeys(filter(None, reasons))),
        blocks=tuple(blocks) if route.backend.name != "reference" else (),
    )


def _attentions(
    module: Any, call: Call, x: Tensor
) -> Iterator[tuple[str, list[str], Explanation | None]]:
    """For each attention in a layer that is inlined: its kernel, and the refusals of faster ones.

    The third item is the route of a block that an encoder calls, as it starts a call of its own.
    """
    if isinstance(module, MultiHeadSelfAttention):
        kernel, refusals = call.route.kernel_for(module._describe(call))
        yield kernel.name, refusals, None
    elif isinstance(module, Encoder):
        for block, its_call in module._calls(call):
            if its_call.can_inline_block(block):
                yield from _attentions(block, its_call, x)
            else:
                yield _called(block, its_call, x)
    elif call.can_inline(module.attn):
        yield from _attentions(module.attn, call, x)
    else:
        yield *_called(module.attn, call, x)[:2], None


def _called(module: nn.Module, call: Call, x: Tensor) -> tuple[str, list[str], Explanation | None]:
    layer: Layer | None = first_layer(module)
    if layer is None:
        return f"your {type(module).__name__}", [], None
    layout = call.layout
    x = layout.scatter(x.values()) if x.is_nested else x
    own = _explain(_intercept(layer._start, x, layout.mask, layout.skip_padding, call.request))
    return own.attention, [], own
