"""A PTX kernel as LLVM IR for the host: one thread's work, as a function that can be resumed.

    i64 step(i64 state, ptr frame, ptr mail, ptr arguments, i64 resume)

It runs until the thread exits, faults, or reaches an instruction at which it may have to wait, and returns
`resume point << 8 | why it stopped`.
"""

from typing import NamedTuple

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator import abi, control, floats, hopper, integers, transfers
from minitensor_kernels.cuda.emulator.parser import Function, Instruction, Label, Module
from minitensor_kernels.cuda.emulator.writer import UnknownInstructionError, Writer

_UNTYPED = control.rules.by_name | hopper.rules.by_name | transfers.rules.by_name
_FLOAT_RULES, _INTEGER_RULES = _UNTYPED | floats.rules.by_name, _UNTYPED | integers.rules.by_name


class Description(NamedTuple):
    """What a launch needs to know of a kernel, as plain data."""

    name: str
    target: int
    parameters: list[int]  # the offset and the size of each
    argument_bytes: int
    max_threads: int
    cluster: int
    static_shared: int
    local_bytes: int
    frame_bytes: int
    constants: str  # in hexadecimal
    lines: list[str]


def translate(ptx: str, name: str, symbol: str) -> tuple[Description, str]:
    module = Module(ptx, name)
    w = Writer(module)
    lines: list[str] = []
    for function in module.functions.values():
        _function(w, function, lines)
    if len(lines) > abi.MAX_LINES:
        raise CudaError(f"{name} has {len(lines)} instructions, and the emulator takes {abi.MAX_LINES}")
    for function in module.functions.values():
        w.begin(f"return{function.start.number}")
        sites = " ".join(f"i64 {i}, label %{site}" for i, site in enumerate(w.return_sites[function.name]))
        w.leave(f"switch i64 {w.load(function.return_site)}, label %exit [{sites}]")

    resumes = " ".join(f"i64 {i}, label %resume{i}" for i in range(1, w.resume_points + 1))
    source = [
        *sorted(w.declarations),
        f"define i64 @{symbol}(i64 %state, ptr %frame, ptr %mail, ptr %arguments, i64 %resume) nounwind {{",
        f"switch i64 %resume, label %label{module.kernel.start.number} [{resumes}]",
        f"fault: ret i64 {abi.FAULT}",
        f"exit: ret i64 {abi.EXIT}",
        "unused:",
        w.body(),
        "unreachable }",
    ]
    description = Description(
        name,
        module.target,
        [number for each in module.kernel.parameters for number in (each.offset, each.size)],
        module.sizes["argument"],
        module.max_threads or abi.MAX_THREADS,
        module.cluster,
        module.sizes["shared"],
        module.sizes["local"],
        w.frame_bytes,
        module.constants.hex(),
        lines,
    )
    return description, "\n".join(source)


def _function(w: Writer, function: Function, lines: list[str]) -> None:
    w.function = function
    for statement in [function.start, *function.body]:
        if isinstance(statement, Label):
            w.begin(f"label{statement.number}")
            continue
        w.instruction, w.line = statement, len(lines)
        lines.append(statement.text)
        try:
            (_guarded if statement.guard else _unguarded)(w, statement)
        except (UnknownInstructionError, LookupError, ValueError, TypeError, StopIteration) as error:
            message = f"the emulator does not know the PTX instruction `{statement.text}`, in {function.name}"
            raise CudaError(message) from error
    w.leave(f"br label %return{function.start.number}")


def _guarded(w: Writer, instruction: Instruction) -> None:
    then, after = w.fresh(), w.fresh()
    w.emit(f"br i1 {w.get(str(instruction.guard), 'pred')}, label %{then}, label %{after}\n{then}:")
    before = w.known.copy()
    _unguarded(w, instruction)
    unchanged = {register: value for register, value in before.items() if w.known.get(register) is value}
    w.begin(after)
    w.known = unchanged


def _unguarded(w: Writer, instruction: Instruction) -> None:
    types = instruction.types[-1:] if instruction.name == "set" else instruction.types
    rule, modifiers = (_FLOAT_RULES if "f" in "".join(types) else _INTEGER_RULES)[instruction.name]
    packed_arithmetic = instruction.name in floats.rules.by_name and w.type.endswith("x2")
    if packed_arithmetic or not modifiers.issuperset(instruction.modifiers):
        raise UnknownInstructionError
    rule(w, *instruction.operands)
