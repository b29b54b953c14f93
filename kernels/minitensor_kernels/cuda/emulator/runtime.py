"""Links the runtime into one module that needs nothing of Numba's, which is thus imported only to fill the cache."""

from typing import Any

import llvmlite.binding as llvm

from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cuda.emulator import (
    abi,
    barriers,
    bulk,
    checks,
    mbarriers,
    native,
    ordering,
    rounding,
    scheduler,
)


def _with_c_convention(symbol: str, function: Any) -> str:
    """Numba's functions return through a pointer, and take another for exceptions."""
    (compiled,) = function.overloads.values()
    signature, kinds = compiled.signature, {"int64": "i64", "float32": "float"}
    result, *parameters = (kinds.get(str(each), "ptr") for each in (signature.return_type, *signature.args))
    arguments = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(parameters))
    return f"""
        declare i32 @"{compiled.fndesc.mangled_name}"(ptr, ptr, {", ".join(parameters)})
        define {result} @"{symbol}"({arguments}) {{
            %result = alloca {result}
            call i32 @"{compiled.fndesc.mangled_name}"(ptr %result, ptr null, {arguments})
            %value = load {result}, ptr %result
            ret {result} %value
        }}"""


def build() -> llvm.ModuleRef:
    """The entry returns a table of the addresses of `abi.EXPORTS`."""
    modules = barriers, bulk, checks, mbarriers, ordering, rounding, scheduler
    defined = {name: value for module in modules for name, value in vars(module).items()}
    exports = ", ".join(f'ptr @"{defined[name].symbol}"' for name in abi.EXPORTS)
    source = [
        f"@table = constant [{len(abi.EXPORTS)} x ptr] [{exports}]",
        f"define ptr @{ENTRY}() {{ ret ptr @table }}",
        *(_with_c_convention(symbol, function) for symbol, function in native.functions.items()),
    ]
    module = llvm.parse_assembly("\n".join(source))
    for function in native.functions.values():
        module.link_in(llvm.parse_assembly(function.inspect_llvm(function.signatures[0])))
    return module
