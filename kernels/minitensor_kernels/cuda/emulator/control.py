"""Branches, calls, and the instructions at which a thread waits for others."""

from collections.abc import Sequence

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.parser import Label, Variable, elements
from minitensor_kernels.cuda.emulator.transfers import parameter_pointer
from minitensor_kernels.cuda.emulator.writer import Rules, UnknownInstructionError, Value, Writer

rules = Rules()

_SHUFFLES = {"up": abi.UP, "down": abi.DOWN, "bfly": abi.BUTTERFLY, "idx": abi.INDEX}
_MATRICES = "sync aligned m8n8 x1 x2 x4 trans shared"
PRODUCTS = {
    "m16n8k16 f32 f16 f16 f32": abi.MMA_F16,
    "m16n8k16 f32 bf16 bf16 f32": abi.MMA_BF16,
    "m16n8k8 f32 tf32 tf32 f32": abi.MMA_TF32,
}


def _label(w: Writer, name: str) -> str:
    label = w.instruction.scope[name]
    if not isinstance(label, Label):
        raise UnknownInstructionError
    return f"label %label{label.number}"


@rules("bra", "uni")
def _branch(w: Writer, target: str) -> None:
    w.leave(f"br {_label(w, target)}")


@rules("brx", "idx uni")
def _branch_by_index(w: Writer, index: str, table: str) -> None:
    targets, chosen = w.function.branch_tables[table], w.get(index, "u32")
    w.checked("require", w.resize(w.op("icmp ult", 32, chosen, len(targets)), 1, 64), abi.BOUNDS)
    cases = " ".join(f"i32 {i}, {_label(w, target)}" for i, target in enumerate(targets))
    w.leave(f"switch i32 {chosen}, label %exit [{cases}]")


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


def post(w: Writer, operands: Sequence[Value], start: int = abi.OPERANDS) -> None:
    for word, value in enumerate(operands, start):
        w.emit(f"store i32 {value}, ptr {w.at('%mail', 4 * word)}")


def words(w: Writer, value: Value) -> tuple[Value, Value]:
    """The lower and the upper half of 64 bits."""
    return w.resize(value, 64, 32), w.resize(w.op("lshr", 64, value, 32), 64, 32)


def suspend(w: Writer, why: int, operands: Sequence[Value] = (), results: int = 0, mask: Value = -1) -> list[str]:
    """Post the operands, return to the scheduler, and read the results once resumed."""
    post(w, [mask, w.line, *operands], abi.MASK)
    w.resume_points += 1
    w.leave(f"ret i64 {w.resume_points << 8 | why}")
    w.begin(f"resume{w.resume_points}")
    return [w.value(f"load i32, ptr {w.at('%mail', 4 * (abi.RESULTS + i))}") for i in range(results)]


def _exchange(w: Writer, why: int, operands: Sequence[Value], targets: list[str], mask: Value = -1) -> None:
    for target, value in zip(targets, suspend(w, why, operands, len(targets), mask), strict=True):
        w.put(target, value, "b32")


@rules("bar barrier", "sync arrive warp cta aligned")
def _barrier(w: Writer, operand: str, threads: str = "0") -> None:
    if w.has("warp"):
        suspend(w, abi.SYNCWARP, mask=w.get(operand, "b32"))
    else:
        why = abi.BARRIER_ARRIVAL if w.has("arrive") else abi.BARRIER
        suspend(w, why, [w.get(operand, "u32"), w.get(threads, "u32")])


@rules("shfl", "sync up down bfly idx")
def _shuffle(w: Writer, d: str, a: str, b: str, c: str, mask: str) -> None:
    mode = _SHUFFLES[w.instruction.modifiers[1]]
    _exchange(w, abi.SHUFFLE, [w.get(a), w.get(b), w.get(c), mode], d.split("|"), w.get(mask))


def ballot(w: Writer, choice: Value, mask: str) -> str:
    return suspend(w, abi.VOTE, [w.resize(choice, 1, 32)], 1, w.get(mask, "b32"))[0]


@rules("vote", "sync all any ballot")
def _vote(w: Writer, d: str, a: str, mask: str) -> None:
    lanes = ballot(w, w.op("xor", 1, w.get(a, "pred"), int(w.has("all"))), mask)  # all agree when none objects
    w.put(d, lanes if w.has("ballot") else w.op("icmp eq" if w.has("all") else "icmp ne", 32, lanes, 0))


@rules("ldmatrix", _MATRICES)
def _load_matrices(w: Writer, d: str, source: str) -> None:
    targets = elements(d)
    _exchange(w, abi.LDMATRIX, [*words(w, w.address(source)), len(targets), int(w.has("trans"))], targets)


@rules("stmatrix", _MATRICES)
def _store_matrices(w: Writer, target: str, a: str) -> None:
    sources = [w.get(each, "b32") for each in elements(a)]
    suspend(w, abi.STMATRIX, [*words(w, w.address(target)), len(sources), int(w.has("trans")), *sources])


@rules("mma", "sync aligned m16n8k16 m16n8k8 row col")
def _multiply_matrices(w: Writer, d: str, a: str, b: str, c: str) -> None:
    _, _, shape, *layouts = w.instruction.modifiers
    if layouts != ["row", "col"] or [len(elements(each)) for each in (d, a, b, c)] != [4, 4, 2, 4]:
        raise UnknownInstructionError
    operands = [w.get(each, "b32") for each in (*elements(a), *elements(b), *elements(c))]
    _exchange(w, PRODUCTS[" ".join([shape, *w.instruction.types])], operands, elements(d))
