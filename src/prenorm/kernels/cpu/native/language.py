"""Functions for Numba whose signatures are their annotations.

`int` is int64, `float` is float64, and a named tuple is a structure of its fields.
"""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from .target import ENVIRONMENT, Target

Function = TypeVar("Function", bound=Callable[..., Any])

TARGET = Target(tuple(os.environ[ENVIRONMENT].split(",")))
LANES = TARGET.lanes
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
FLAGS = ir.VectorType(ir.IntType(1), LANES)


def _register_type(name: str, llvm_type: ir.Type) -> Any:
    kind = type(name, (types.Type,), {})
    register_model(kind)(lambda manager, own: models.PrimitiveModel(manager, own, llvm_type))
    return kind(name)


_VECTOR, _MASK = _register_type("Vector", FLOATS), _register_type("Mask", FLAGS)
Vector: TypeAlias = Annotated[Any, _VECTOR]
"""LANES float32 numbers."""
Mask: TypeAlias = Annotated[Any, _MASK]
"""LANES truth values."""
Integer: TypeAlias = Annotated[Any, types.int64]
Number: TypeAlias = Annotated[Any, types.float64]
"""In a primitive, `int` and `float` go by these names, as their values are LLVM's."""
Builder: TypeAlias = Any

SEPARATE: set[str] = set()
"""The names of the functions that are not to be inlined."""


def numba_type(hint: Any) -> Any:
    if hasattr(hint, "_fields"):
        fields = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([numba_type(field) for field in fields], hint)
    if get_origin(hint) is tuple:
        return types.BaseTuple.from_types([numba_type(field) for field in get_args(hint)])
    scalars = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}
    return scalars[hint] if hint in scalars else hint.__metadata__[0]


def llvm_type(hint: Any) -> ir.Type:
    return default_manager[numba_type(hint)].get_value_type()


def _signature(function: Callable[..., Any], skip: int = 0) -> Any:
    hints = get_type_hints(function, include_extras=True)
    names = list(inspect.signature(function).parameters)[skip:]
    return numba_type(hints["return"])(*(numba_type(hints[name]) for name in names))


def inline(function: Function) -> Function:
    """Compile a function that becomes part of its callers."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    compiled = numba.njit(_signature(function), error_model="numpy", **options)(function)
    return cast(Function, compiled)


def separate(function: Function) -> Function:
    """Compile a function that is large or seldom run, and is called."""
    SEPARATE.add(function.__name__)
    return inline(function)


def implement(name: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Make `name`, a function or an operator, stand for the instructions that `emit` builds."""
    template = type("Template", (templates.ConcreteTemplate,), {"key": name, "cases": [signature]})
    templates.infer_global(name, types.Function(template))

    @lower_builtin(name, *signature.args)  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: Builder, _: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if result is None else result


def primitive(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function that builds LLVM instructions. Kernels call it without its first argument."""
    implement(emit, _signature(emit, skip=1), emit)
    return emit
