"""The one place that decides how a call runs: its back end, its layout, its attention kernel."""

import importlib.util
import os
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prenorm.kernels.attention import AttentionSpec, Kernel
from prenorm.kernels.backend import Backend, Reference
from prenorm.kernels.cpu import library, openmp
from prenorm.kernels.cpu.backend import Cpu
from prenorm.kernels.cpu.recorder import FLOATS
from prenorm.runtime import internals, modules
from prenorm.runtime.context import inside_reference
from prenorm.runtime.layout import Layout, compute_dtype

CUDA_KERNELS = os.environ.get("PRENORM_CUDA_KERNELS") == "1"  # opt-in: they have not run on a GPU


class Route(NamedTuple):
    backend: Backend
    """Made for this call. It holds the layout."""
    may_inline: bool = True
    """Whether any child may be inlined."""
    why_padded: str | None = None
    """Why the stream must stay (B, T, D), if it must."""
    why_stock: str | None = None
    """Why the device's own back end cannot run, if it cannot."""

    def kernel_for(self, attention: AttentionSpec) -> tuple[Kernel, list[str]]:
        """The back end's first kernel that accepts, and why those before it did not."""
        refusals: list[str] = []
        for kernel in self.backend.kernels:
            if (refusal := kernel.refuses(attention, self.backend.layout)) is None:
                return kernel, refusals
            refusals.append(f"{kernel.name} {refusal}")
        raise AssertionError("every back end ends with the reference, which accepts all")


def choose(
    module: nn.Module, x: Tensor, mask: Tensor | None, skip_padding: bool, surveyed: bool = False
) -> Route:
    """`surveyed` says that nothing inside the module needs a padded stream."""
    if mask is not None and torch.is_grad_enabled():
        mask = mask.clone()  # the backward pass reads it, when the caller may have refilled it
    if x.is_nested:
        layout, x = Layout.of_jagged(x), x.values()
    else:
        layout = Layout(x.shape[0], x.shape[1], mask, skip_padding, given_mask=mask)
    if x.is_cpu:
        openmp.ask_only_for_what_is_granted()
    if reason := _why_reference(module, x):
        return Route(Reference(layout, x.device), may_inline=False, why_padded=reason)
    backend, why_stock = _backend_for(x)
    global_hooks = internals.has_global_hooks()
    why_padded = "a global module hook is registered" if global_hooks else None
    if not (why_padded or surveyed):
        why_padded = modules.why_padded(module)
    if mask is not None and backend.worth_finding_tokens(x, may_pack=not why_padded):
        layout.find_tokens()
        assert layout.indices is not None
        if not torch.compiler.is_compiling() and layout.indices.numel() == mask.numel():
            layout.padding = layout.indices = layout.offsets = None  # all are real
    layout.packed = layout.indices is not None and layout.skip_padding and not why_padded
    return Route(backend(layout, x.device), not global_hooks, why_padded, why_stock)


def _why_reference(module: nn.Module, x: Tensor) -> str | None:
    if internals.LACKING:
        return f"this torch lacks {internals.LACKING[0]}"
    if internals.under_transform():
        return "a torch.func transform or forward-mode AD is active"
    if internals.is_exporting():
        return "the module is being exported"
    if internals.under_dispatch_mode():
        return "a dispatch mode is active"
    if type(x) not in internals.PLAIN_TENSORS or x.is_meta:
        return "the input is a meta tensor, or of a tensor subclass"
    return "the call is inside reference()" if inside_reference(module, x) else None


def _backend_for(x: Tensor) -> tuple[type[Backend], str | None]:
    """The back end, and why it is the stock one where the device has its own."""
    if x.is_cpu:
        dtype = x.dtype if x.dtype not in FLOATS else compute_dtype(x)
        reason = library.why_unavailable() if dtype in FLOATS else f"no CPU kernel takes {dtype}"
        return Backend if reason else Cpu, reason
    if not (x.is_cuda and CUDA_KERNELS):
        return Backend, None
    if reason := _why_no_cuda_kernels(x.device, compute_dtype(x)):
        return Backend, reason
    from prenorm.kernels.cuda import Cuda  # not at the top, as it loads Triton

    return Cuda, None


@internals.constant_when_compiled
def _why_no_cuda_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA card of compute capability 8.0 or more"
    if dtype == torch.float64:
        return "there are no kernels for float64"
    from prenorm.kernels.cuda.launch import why_no_launch

    return why_no_launch()
