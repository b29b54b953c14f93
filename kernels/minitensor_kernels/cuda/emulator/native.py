"""What the runtime's source needs beyond Python: Numba as its compiler, pointers and casts."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from minitensor_kernels.cuda.emulator import abi

State = Any  # a record of `abi.STATE`, passed by address
Function = TypeVar("Function", bound=Callable[..., Any])

_I64 = ir.IntType(64)
_TYPES = {
    int: types.int64,
    bool: types.int64,
    float: types.float32,
    State: numba.from_dtype(abi.STATE),
    None: types.void,
}

functions: dict[str, Any] = {}  # all that are native, by symbol


def native(function: Function) -> Function:
    """Compile now, for the annotated types. The code allocates nothing and raises nothing, so it runs without Numba.

    Callers get only a declaration, which `runtime` links. Numba would optimise a function again in each of its callers.
    """
    annotations, symbol = inspect.signature(function), f"{function.__module__}.{function.__name__}"
    parameters = (_TYPES[parameter.annotation] for parameter in annotations.parameters.values())
    signature = _TYPES[annotations.return_annotation](*parameters)
    options = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    functions[symbol] = numba.njit(signature, boundscheck=False, **options)(function)
    llvm.add_symbol(symbol, 1)  # Numba loads each caller, though it never runs it
    return cast(Function, types.ExternalFunction(symbol, signature))


def _primitive(signature: Any, generate: Callable[..., Any]) -> Any:
    """A function of one value, which `generate(builder, value, result type)` writes in IR."""

    def typing(context: Any, value: Any) -> Any:
        return signature, lambda target, builder, _, values: generate(
            builder, values[0], target.get_value_type(signature.return_type)
        )

    return intrinsic(typing)


bytes_at, halves_at, words_at, longs_at = (
    _primitive(types.CPointer(item)(types.int64), ir.IRBuilder.inttoptr)
    for item in (types.uint8, types.uint16, types.uint32, types.int64)
)
as_float = _primitive(types.float32(types.uint32), ir.IRBuilder.bitcast)
as_word = _primitive(types.uint32(types.float32), ir.IRBuilder.bitcast)
count_ones = _primitive(types.int64(types.int64), lambda builder, value, _: builder.ctpop(value))
leading_zeros = _primitive(types.int64(types.int64), lambda builder, value, _: builder.ctlz(value, ir.IntType(1)(0)))
address_of = _primitive(types.int64(_TYPES[State]), ir.IRBuilder.ptrtoint)


def _call(context: Any, function: Any, arguments: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = builder.inttoptr(values[0], ir.FunctionType(_I64, [_I64] * len(arguments)).as_pointer())
        return builder.call(callee, [builder.extract_value(values[1], i) for i in range(len(arguments))])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


call: Any = intrinsic(_call)  # call(address, tuple of integers)
