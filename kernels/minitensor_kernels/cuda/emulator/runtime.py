"""Links the runtime into one module that needs nothing of Numba's, which is thus imported only to fill the cache."""

from typing import Any

import llvmlite.binding as llvm

from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cuda.emulator import abi, barriers, bulk, checks, mbarriers, ordering, rounding, scheduler


def _with_c_convention(name: str, function: Any) -> str:
    """Numba's functions return through a pointer, and take another for exceptions."""
    ((signature, compiled),) = function.overloads.items()
    kinds = ["i64" if str(each) == "int64" else "ptr" for each in signature]
    parameters = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(kinds))
    return f"""
        declare i32 @"{compiled.fndesc.mangled_name}"(ptr, ptr, {", ".join(kinds)})
        define i64 @{name}({parameters}) {{
            %result = alloca i64
            call i32 @"{compiled.fndesc.mangled_name}"(ptr %result, ptr null, {parameters})
            %value = load i64, ptr %result
            ret i64 %value
        }}"""


def build() -> llvm.ModuleRef:
    """The entry returns a table of the addresses of `abi.EXPORTS`."""
    modules = barriers, bulk, checks, mbarriers, ordering, rounding, scheduler
    defined = {name: value for module in modules for name, value in vars(module).items()}
    functions = {name: defined[name] for name in abi.EXPORTS}
    source = [
        f"@table = constant [{len(functions)} x ptr] [{', '.join(f'ptr @{name}' for name in functions)}]",
        f"define ptr @{ENTRY}() {{ ret ptr @table }}",
        *(_with_c_convention(name, function) for name, function in functions.items()),
    ]
    module = llvm.parse_assembly("\n".join(source))
    for function in functions.values():
        part = llvm.parse_assembly(function.inspect_llvm(function.signatures[0]))
        for each in part.functions:
            if not each.is_declaration and each.linkage == llvm.Linkage.external:
                each.linkage = "weak_odr"  # one export may hold a copy of another
        module.link_in(part)
    return module
