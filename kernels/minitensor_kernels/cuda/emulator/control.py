"""Branches, calls, and the instructions at which a thread waits for others."""

from collections.abc import Sequence

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.parser import Label, Variable, elements
from minitensor_kernels.cuda.emulator.transfers import parameter_pointer
from minitensor_kernels.cuda.emulator.writer import Rules, UnknownInstructionError, Value, Writer

rules = Rules()

_SHUFFLES = {"up": abi.UP, "down": abi.DOWN, "bfly": abi.BUTTERFLY, "idx": abi.INDEX}
_PRODUCTS = {
    "m16n8k16 f32 f16 f16 f32": abi.MMA_F16,
    "m16n8k16 f32 bf16 bf16 f32": abi.MMA_BF16,
    "m16n8k8 f32 tf32 tf32 f32": abi.MMA_TF32,
}


@rules("bra", "uni")
def _branch(w: Writer, target: str) -> None:
    label = w.instruction.scope[target]
    if not isinstance(label, Label):
        raise UnknownInstructionError
    w.leave(f"br label %label{label.number}")


@rules("ret exit", "uni")
def _return(w: Writer) -> None:
    ends = w.instruction.name == "exit" or w.function is w.module.kernel
    w.leave(f"ret i64 {abi.EXIT}" if ends else f"br label %return{w.function.start.number}")


@rules("trap")
def _trap(w: Writer) -> None:
    w.checked("require", 0, abi.TRAP)


def _copy_parameter(w: Writer, target: object, source: object, like: Variable) -> None:
    value = w.value(f"load i{8 * like.size}, ptr {parameter_pointer(w, source, 0, like.size)}, align 1")
    w.emit(f"store i{8 * like.size} {value}, ptr {parameter_pointer(w, target, 0, like.size)}, align 1")


@rules("call", "uni")
def _call(w: Writer, *operands: str) -> None:
    """A jump to the function's one copy, which jumps back by the number of the call."""
    results, name, *arguments = operands if operands[0].startswith("(") else ("()", *operands)
    callee, scope = w.module.functions[name], w.instruction.scope
    if callee is w.function:
        raise UnknownInstructionError
    for parameter, argument in zip(callee.parameters, elements("".join(arguments)), strict=True):
        _copy_parameter(w, parameter, scope[argument], parameter)
    site = w.fresh()
    w.store(callee.return_site, len(w.return_sites[name]))
    w.return_sites[name].append(site)
    w.leave(f"br label %label{callee.start.number}")
    w.begin(site)
    for result, target in zip(callee.results, elements(results), strict=True):
        _copy_parameter(w, scope[target], result, result)


def _suspend(w: Writer, why: int, operands: Sequence[Value] = (), results: int = 0, mask: Value = -1) -> list[str]:
    """Post the operands, return to the scheduler, and read the results once resumed."""
    for word, value in enumerate([mask, w.line, *operands], abi.MASK):
        w.emit(f"store i32 {value}, ptr {w.at('%mail', 4 * word)}")
    w.resume_points += 1
    w.leave(f"ret i64 {w.resume_points << 8 | why}")
    w.begin(f"resume{w.resume_points}")
    return [w.value(f"load i32, ptr {w.at('%mail', 4 * (abi.RESULTS + i))}") for i in range(results)]


def _exchange(w: Writer, why: int, operands: Sequence[Value], targets: list[str], mask: Value = -1) -> None:
    for target, value in zip(targets, _suspend(w, why, operands, len(targets), mask), strict=True):
        w.put(target, value, "b32")


@rules("griddepcontrol", "wait launch_dependents")
def _follow(w: Writer) -> None:
    """Kernels never overlap here."""


@rules("bar barrier", "sync warp cta aligned")
def _barrier(w: Writer, operand: str) -> None:
    if w.has("warp"):
        _suspend(w, abi.SYNCWARP, mask=w.get(operand, "b32"))
    else:
        _suspend(w, abi.BARRIER)


@rules("shfl", "sync up down bfly idx")
def _shuffle(w: Writer, d: str, a: str, b: str, c: str, mask: str) -> None:
    mode = _SHUFFLES[w.instruction.modifiers[1]]
    _exchange(w, abi.SHUFFLE, [w.get(a), w.get(b), w.get(c), mode], d.split("|"), w.get(mask))


@rules("vote", "sync all any ballot")
def _vote(w: Writer, d: str, a: str, mask: str) -> None:
    choice = w.op("xor", 1, w.get(a, "pred"), int(w.has("all")))  # all agree when none objects
    (ballot,) = _suspend(w, abi.VOTE, [w.resize(choice, 1, 32)], 1, w.get(mask, "b32"))
    w.put(d, ballot if w.has("ballot") else w.op("icmp eq" if w.has("all") else "icmp ne", 32, ballot, 0))


@rules("ldmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _load_matrices(w: Writer, d: str, source: str) -> None:
    targets, address = elements(d), w.address(source)
    low, high = w.resize(address, 64, 32), w.resize(w.op("lshr", 64, address, 32), 64, 32)
    _exchange(w, abi.LDMATRIX_TRANSPOSED if w.has("trans") else abi.LDMATRIX, [low, high, len(targets)], targets)


@rules("mma", "sync aligned m16n8k16 m16n8k8 row col")
def _multiply_matrices(w: Writer, d: str, a: str, b: str, c: str) -> None:
    _, _, shape, *layouts = w.instruction.modifiers
    if layouts != ["row", "col"] or [len(elements(each)) for each in (d, a, b, c)] != [4, 4, 2, 4]:
        raise UnknownInstructionError
    operands = [w.get(each, "b32") for each in (*elements(a), *elements(b), *elements(c))]
    _exchange(w, _PRODUCTS[" ".join([shape, *w.instruction.types])], operands, elements(d))
