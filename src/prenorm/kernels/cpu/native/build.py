"""Compiles all kernels into one object file, and writes it to the standard output.

Numba turns each function into LLVM's language. They are optimized only here, once, and together.
"""

import ctypes
import sys

import llvmlite.binding as llvm
import numba
from numba.core import codegen

from . import tiles
from .language import SEPARATE, TARGET
from .target import ENTRY

_EXTERNAL = {"omp_get_thread_num", "sched_yield", "memcpy", "memset", "memmove"}


def _skip_numbas_machine_code() -> None:
    """It would never be run, and takes half of the time to make."""
    engine, somewhere = codegen.JitEngine, ctypes.c_int64()
    engine.finalize_object = lambda _: None
    engine.get_function_address = lambda *_: ctypes.addressof(somewhere)
    engine.get_global_value_address = engine.get_function_address
    llvm.add_symbol(tiles.SYMBOL, 1)


def build() -> bytes:
    _skip_numbas_machine_code()
    from .team import work

    compiled = numba.cfunc("void(int64)", error_model="numpy", _nrt=False)(work)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    product = llvm.parse_assembly(str(tiles.tile_module()))
    product.triple, product.data_layout = module.triple, module.data_layout
    module.link_in(product)
    module.get_function(compiled.native_name).name = ENTRY
    for function in module.functions:
        if not function.is_declaration and function.name not in (ENTRY, tiles.SYMBOL):
            function.linkage = "internal"
            separate = any(f"{len(name)}{name}B" in function.name for name in SEPARATE)
            function.add_function_attribute("noinline" if separate else "alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"

    features = ",".join(f"+{feature}" for feature in TARGET.features)
    target = llvm.Target.from_triple(module.triple)
    # The loader may put code and constants further apart than a 32-bit offset reaches.
    machine = target.create_target_machine(
        features=features, opt=2, jit=True, reloc="static", codemodel="large"
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    pipeline = passes.getModulePassManager()
    pipeline.add_ipsccp_pass()  # it finds that no function fails, so that Python is not needed
    pipeline.add_simplify_cfg_pass()
    pipeline.add_global_dead_code_eliminate_pass()
    pipeline.run(module, passes)
    needed = {
        f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")
    }
    assert needed <= _EXTERNAL, f"a kernel may raise, or needs a library: {needed}"
    return bytes(machine.emit_object(module))


def main() -> None:
    sys.stdout.buffer.write(build())
