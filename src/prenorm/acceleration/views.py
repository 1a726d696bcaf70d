"""Our encoder, block and attention as views: they own nothing, and read another model's layers."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from prenorm.acceleration.family import Family, Step, find
from prenorm.acceleration.state import Memory, State
from prenorm.acceleration.survey import Survey
from prenorm.attention import MultiHeadSelfAttention
from prenorm.block import Block, PostNormBlock, TransformerBlock
from prenorm.encoder import Encoder
from prenorm.kernels.attention import AttentionSpec
from prenorm.kernels.backend import Stream
from prenorm.maps.selection import Select
from prenorm.runtime import equivalents, internals, modules
from prenorm.runtime.call import Call
from prenorm.runtime.modules import Composite, Runner, inlinable
from prenorm.runtime.request import Request

_SETTINGS = "training", "skip_padding", "checkpoint", "forward"
_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


class View(nn.Module):
    """Refuses the changes that the model itself would not see, and could not save."""

    remembers = False  # a recording must hold for the whole trunk: see `EncoderView.state`
    d_model: int | None = None

    def __init__(self, **references: Any) -> None:
        nn.Module.__init__(self)
        vars(self).update(references)  # not as children

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTINGS and not name.startswith("_"):
            _refuse_change()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in internals.children_of(self):
            _refuse_change()
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def extra_repr(self) -> str:
        return ""


def _refuse_change(*_: object) -> NoReturn:
    raise RuntimeError(
        "this is a view of the layers of another model: make the change in that model's own "
        "layers. For a model from `load` or `convert`, they are in `model.shell`."
    )


@inlinable
class AttentionView(View, MultiHeadSelfAttention):  # type: ignore[misc]
    block: "BlockView"

    # mypy takes the base class's attributes for writable ones.
    q_norm: Any = property(lambda self: self.block.part(self.block.family.q_norm))
    k_norm: Any = property(lambda self: self.block.part(self.block.family.k_norm))
    out: Any = property(lambda self: self.block.part(self.block.family.out[0]))
    num_heads: Any = property(lambda self: self._sizes()[0])
    scale: Any = property(lambda self: self.block.family.scale_of(self.block.trunk, self.source))
    position_bias: Any = property(lambda self: self.block.family.position_bias_of(self.block.trunk))

    @property
    def source(self) -> Any:
        return find(self.block.layer, self.block.family.attention)

    @property
    def rotary(self) -> Any:  # type: ignore[override]
        return self.block.family.rotary_of(self.block.trunk, self.block.layer)

    @property
    def window(self) -> Any:  # type: ignore[override]
        block = self.block
        return block.family.window_of(block.trunk, block.layer, block.number)

    def _sizes(self) -> tuple[int, int, int]:
        size = self.block.family.head_size_of(self.source)
        widths = [_width(self.block.part(step)) for step in self.block.family.qkv[:2]]
        if len(widths) == 1:
            widths = [widths[0] // 3] * 2
        return widths[0] // size, widths[1] // size, size

    def _dropout_rate(self) -> float:
        return self.block.family.dropout_of(self.source)

    def _project(self, x: Stream, call: Call, attention: AttentionSpec) -> Sequence[Stream]:
        outputs = [call(self.block.part(step), x) for step in self.block.family.qkv]
        return call.split_heads(outputs, attention)

    def _output(self, x: Stream, call: Call) -> Stream:
        for step in self.block.family.out:
            x = call(self.block.part(step), x)
        return x


def _width(linear: Any) -> int:
    return int(linear.weight.shape[0] if type(linear) is nn.Linear else linear.out_features)


@inlinable
class FeedForwardView(View, Composite):
    block: "BlockView"

    def compute(self, x: Any, call: Runner) -> Any:
        part, family = self.block.part, self.block.family
        hidden = call(part(family.ffn[1]), call(part(family.ffn[0]), x))
        if family.up:
            hidden = call.multiply(hidden, call(part(family.up), x))
        for step in family.ffn[2:]:
            hidden = call(part(step), hidden)
        return hidden


@inlinable
class BlockView(View, Block):
    """Its child `layer` is the model's own."""

    family: Family
    survey: Survey
    trunk: nn.Module
    layer: nn.Module
    number: int

    norm1: Any = property(lambda self: self.part(self.family.norm1))
    norm2: Any = property(lambda self: self.part(self.family.norm2))

    def __init__(self, encoder: "EncoderView", layer: nn.Module, number: int) -> None:
        shared = {"family": encoder.family, "survey": encoder.survey, "trunk": encoder.trunk}
        super().__init__(**shared, number=number, skip_padding=encoder.skip_padding, frozen={})
        attn, ffn = AttentionView(block=self), FeedForwardView(block=self)
        internals.set_children(self, layer=layer, attn=attn, ffn=ffn)

    def part(self, step: Step | None) -> Any:
        """The module that does one step of the layer; None if there is nothing to do."""
        if step is None:
            return None
        if not isinstance(step, str):
            frozen: Any = self.frozen
            return frozen[step] if step in frozen else step(self.layer)
        value = find(self.layer, step)
        if isinstance(value, nn.Module):
            return value
        if callable(value):
            return equivalents.FUNCTIONS[value]
        return nn.Dropout(value) if self.layer.training and value else None

    def replace_linears(self, replacement: Callable[[Any], nn.Module]) -> None:
        family, frozen = self.family, vars(self)["frozen"]
        for step in (*family.qkv, *family.out, *family.ffn, family.up):
            if step is None or (new := replacement(old := self.part(step))) is old:
                continue
            vars(new)["weight"] = None  # the layer's own code may look at it
            if isinstance(step, str):
                self.layer.set_submodule(step, new)
            else:
                frozen[step] = new
                internals.set_children(self, **{step.__name__: new})

    def compute(self, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        kind: Any = TransformerBlock if self.family.is_pre_norm(self.layer) else PostNormBlock
        x, weights = kind.compute(self, x, call)
        if self.family.clamps_float16 and x.dtype == torch.float16:
            x = call.combine(torch.clamp, x, min=-_FLOAT16_LIMIT, max=_FLOAT16_LIMIT)
        return x, weights

    def _start(self, *args: Any, **kwargs: Any) -> Call:
        if reason := self.survey.refusal_of_layer(self.layer, self.trunk):
            raise RuntimeError(f"prenorm's block cannot run this layer: layer{reason}")
        return super()._start(*args, **kwargs)

    def _normalizes_first(self) -> bool:
        return self.family.is_pre_norm(self.layer) and not isinstance(self.norm1, nn.Identity)


class Blocks(nn.ModuleList):
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        internals.set_children(self, **{str(number): each for number, each in enumerate(blocks)})

    __setitem__ = __delitem__ = add_module = insert = _refuse_change  # type: ignore[assignment]


class EncoderView(View, Encoder):
    """The layers and the final norm of a trunk."""

    family: Family
    survey: Survey
    trunk: nn.Module

    def __init__(self, trunk: nn.Module, family: Family, skip_padding: bool) -> None:
        super().__init__(trunk=trunk, family=family, survey=Survey(family, trunk))
        # The memory is in a list, so that setting it is no change to this module.
        vars(self).update(whole=nn.ModuleList([self, trunk]), latest=[None])
        self.skip_padding, self.checkpoint = skip_padding, False
        internals.set_children(self, blocks=Blocks([]), norm=None)

    def state(self) -> State:
        """Catch up with whatever has changed in the trunk. This runs at every call."""
        whole, latest = vars(self)["whole"], vars(self)["latest"]
        remembers = not (
            torch.compiler.is_compiling() or internals.is_exporting() or internals.LACKING
        )
        memory = latest[0] if remembers else None
        settings = self.family.settings_of(self.trunk) if remembers else {}
        if memory is None or not (memory.has(settings) and memory.holds_for(whole)):
            self._follow()
            if refusal := self.survey.refusal(self.trunk):
                return State(refusal)
            if hook := modules.why_padded(self):
                return State(hook=self._in_the_trunks_words(hook))
            if remembers:
                memory = latest[0] = Memory(whole, internals.SEALED in vars(self), settings)
        if internals.has_global_hooks():
            return State(hook="a global module hook is registered")
        return State(memory=memory)

    def _in_the_trunks_words(self, reason: str) -> str:
        """It starts with the name that a module has in this view."""
        layers = self.family.layers
        return re.sub(r"^blocks\.(\d+)\.layer", rf"{layers}.\1" if layers else "layer", reason)

    def _follow(self) -> None:
        family, trunk = self.family, self.trunk
        layers, blocks = family.layers_of(trunk), cast(list[BlockView], list(self.blocks))
        kept = [block for block, layer in zip(blocks, layers, strict=False) if block.layer is layer]
        if not len(kept) == len(blocks) == len(layers):
            known = {block.number: block for block in kept}  # with the user's hooks on them
            views = [known.get(n) or BlockView(self, layer, n) for n, layer in enumerate(layers)]
            internals.set_children(self, blocks=Blocks(views))
        if family.final_norm and (norm := find(trunk, family.final_norm)) is not self.norm:
            internals.set_children(self, norm=norm)

    def run(
        self,
        state: State,
        x: Tensor,
        padding_mask: Tensor | None,
        skip_padding: bool,
        request: Request,
        with_states: bool = False,
    ) -> tuple[Tensor, list[Tensor | None], list[Tensor] | None]:
        """The output, each layer's maps, and if asked the input and each layer's output."""
        if not with_states:
            out, *maps = self._run(x, padding_mask, skip_padding, request, state.memory)
            return out, list(maps), None
        call = self._start(x, padding_mask, skip_padding, request)
        states, maps, stream = self._states(call.layout.zero_padding(x), call)
        out = states[-1] if self.norm is None else call.leave(call(self.norm, stream))
        return out, maps, states

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        *,
        need_weights: bool | Select = False,
        **tensors: Tensor | None,
    ) -> tuple[Tensor, list[Tensor | None] | None]:
        request = Request(need_weights, **tensors)
        out, maps, _ = self.run(self._runnable(), x, padding_mask, self.skip_padding, request)
        return out, maps if need_weights else None

    def hidden_states(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        self._runnable()
        return super().hidden_states(*args, **kwargs)

    def _runnable(self) -> State:
        state = self.state()
        if state.refusal:
            raise RuntimeError(f"prenorm's blocks cannot run this model: {state.refusal}")
        return state

    def _run_block(self, block: nn.Module, x: Stream, call: Call) -> tuple[Stream, Stream | None]:
        path = self.family.layerdrop
        if path and self.trunk.training and (rate := find(self.trunk, path)):
            x = call.backend.stream(call.backend.materialize(x))  # a draw must not be replayed
            if torch.rand((), device="cpu") < rate:
                return x, None
        return super()._run_block(block, x, call)

    def _wants_checkpoint(self, block: Any) -> bool:
        layer = block.layer
        return self.checkpoint or (
            getattr(layer, "gradient_checkpointing", False) and layer.training
        )
