"""CUDA graphs for a frozen encoder: one launch for a call that would wait for hundreds."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prenorm.encoder import Encoder
from prenorm.kernels.backend import Backend
from prenorm.runtime import internals, route
from prenorm.runtime.call import Call
from prenorm.runtime.checks import check_input
from prenorm.runtime.context import interception
from prenorm.runtime.layout import Layout
from prenorm.runtime.request import Request

MOST_TOKENS = 1 << 14  # in a padded bucket; a larger call is not bound by its launches
MOST_GRAPHS = 32  # once there are so many, calls of other sizes run without one

# Torch allows a process one capture at a time, and the graphs of all snapshots share memory.
_LOCK = threading.Lock()
_STREAMS: dict[torch.device, torch.cuda.Stream] = {}
_LIVING: dict[torch.device, weakref.WeakSet[torch.cuda.CUDAGraph]] = {}


class _Graph(NamedTuple):
    x: Tensor
    mask: Tensor
    replay: Callable[[], Tensor]


class Recorder:
    """Records all graphs of a device on one stream and in one pool, so that they share memory.

    Destroying any graph frees the stream's cuBLAS workspace, whose address the others still hold.
    So nothing runs on that stream outside a capture. The workspace is then allocated in the pool,
    which keeps its memory until the last graph is gone.
    """

    def record(self, function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
        """A replay of `function`. A replay of any graph may overwrite its result."""
        with torch.cuda.device(device):
            function()  # libraries set up at their first call, which no graph can hold
            if device not in _STREAMS:
                # Torch lends the same 32 streams of each priority to all; few ask for this one.
                _STREAMS[device], _LIVING[device] = (
                    torch.cuda.Stream(priority=-1),
                    weakref.WeakSet(),
                )
            others = list(_LIVING[device])  # held, so that none is destroyed during the capture
            pool = others[0].pool() if others else None  # a pool ends with its last graph
            graph, stream = torch.cuda.CUDAGraph(), _STREAMS[device]
            with (
                torch.cuda.stream(stream),  # a capture that fails does not restore the stream
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                result = function()
            _LIVING[device].add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def serves(self, x: Tensor) -> bool:
        """The buffers are shared, so all calls must be in the order of a single stream."""
        return x.is_cuda and torch.cuda.current_stream(x.device) == torch.cuda.default_stream(
            x.device
        )


class GraphedEncoder(Encoder):
    """Rounds the batch size, the length and the token count up, and replays that bucket's graph."""

    graphs: dict[tuple[int, int, int, torch.dtype], _Graph]
    recorder: Recorder

    @classmethod
    def install(cls, encoder: Encoder, recorder: Recorder) -> None:
        """Does nothing to an encoder that holds code of the user's."""
        if all(_is_recordable(part) for part in encoder.modules() if part is not encoder):
            encoder.__class__ = cls
            vars(encoder).update(graphs={}, recorder=recorder)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None, **options: Any) -> Any:
        check_input(x, padding_mask, self.d_model)
        plain = all(value is None or value is False for value in options.values())
        if plain and (self.skip_padding or padding_mask is None) and self._may_replay(x):
            padding = 0 if padding_mask is None else int(padding_mask.sum())  # the one sync
            with _LOCK:
                if (out := self._replay(x, padding_mask, padding)) is not None:
                    return out, None
        return super().forward(x, padding_mask, **options)

    def _may_replay(self, x: Tensor) -> bool:
        if x.is_nested or interception.active or not self.recorder.serves(x):
            return False
        small = 0 < _bucket(x.shape[0]) * _bucket(x.shape[1]) <= MOST_TOKENS
        return small and not route.choose(self, x, None, skip_padding=True).why_padded

    def _replay(self, x: Tensor, mask: Tensor | None, padding: int) -> Tensor | None:
        batch, length, width = x.shape
        rows, columns = _bucket(batch), _bucket(length)
        tokens = min(_bucket(max(batch * length - padding, 64)), rows * columns)
        key = rows, columns, tokens, x.dtype
        if key not in self.graphs:
            if len(self.graphs) == MOST_GRAPHS:
                return None
            with torch.inference_mode(False), torch.no_grad():
                inputs = (
                    x.new_zeros(rows, columns, width),
                    x.new_ones(rows, columns, dtype=torch.bool),
                )
                replay = self.recorder.record(lambda: self._fixed_size(*inputs, tokens), x.device)
            self.graphs[key] = _Graph(*inputs, replay)
        graph = self.graphs[key]
        graph.x[:batch, :length] = x
        graph.mask.fill_(True)[:batch, :length] = False if mask is None else mask
        return graph.replay()[:batch, :length].clone(memory_format=torch.contiguous_format)

    def _fixed_size(self, x: Tensor, mask: Tensor, tokens: int) -> Tensor:
        """The forward pass on the real tokens and enough padded ones to make `tokens`: no sync."""
        places = mask.flatten().to(torch.uint8).argsort(stable=True)[:tokens]
        layout = Layout(
            x.shape[0], x.shape[1], mask, skip_padding=True, indices=places, packed=True
        )
        call = Call(route.Route(Backend(layout, x.device)), Request(), x.dtype)
        out, _ = self.compute(layout.pack(layout.zero_padding(x)), call)
        return layout.zero_padding(call.leave(out))


def _is_recordable(module: nn.Module) -> bool:
    """Other code may wait for the device, and torch does not recover from a capture that fails."""
    known = type(module).__module__.startswith(("prenorm.", "torch.nn.modules."))
    return known and not internals.LACKING and internals.is_untouched(module)


def _bucket(size: int) -> int:
    """The next of 1, 2, ..., 8, 10, 12, 14, 16, 20, ...: at most a quarter more."""
    step = 1 << max(0, size.bit_length() - 3)
    return -(-size // step) * step
