"""Instructions that move bits between registers and memory, whatever their type."""

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.integers import combine
from minitensor_kernels.cuda.emulator.parser import Register, Variable, elements, width
from minitensor_kernels.cuda.emulator.writer import SPACES, Rules, UnknownInstructionError, Value, Writer

rules = Rules()

_ORDERINGS = "volatile weak relaxed acquire release acq_rel sc cta gpu gl sys"  # one thread runs at a time
_HINTS = "nc ca cg cs lu cv wb wt L1::no_allocate L1::evict_first L1::evict_last L2::64B L2::128B L2::256B"
_ACCESS = f"global shared local const param v2 v4 {_ORDERINGS} {_HINTS}"


@rules("mov")
def _move(w: Writer, d: str, a: str) -> None:
    bits, targets, sources = width(w.type), elements(d), elements(a)
    part = bits // max(len(targets), len(sources))
    if len(sources) > 1:
        whole: Value = 0
        for i, source in enumerate(sources):
            whole = w.op(
                "or", bits, whole, w.op("shl", bits, w.resize(w.get(source, f"b{part}"), part, bits), i * part)
            )
        w.put(d, whole)
    elif len(targets) > 1:
        whole = w.get(a)
        for i, target in enumerate(targets):
            w.put(target, w.resize(w.op("lshr", bits, whole, i * part), bits, part), f"b{part}")
    elif w.instruction.scope.get(sources[0]) in w.sums:  # ptxas makes them one register, so this is no use of it
        w.store(w.register(targets[0]), w.load(w.register(sources[0])))
    else:
        w.put(targets[0], w.get(sources[0]))


@rules("selp")
def _select(w: Writer, d: str, a: str, b: str, condition: str) -> None:
    w.put(d, w.select(w.get(condition, "pred"), f"i{width(w.type)}", w.get(a), w.get(b)))


@rules("cvta", "to global const param shared local")
def _convert_address(w: Writer, d: str, a: str) -> None:
    base = SPACES.get(w.instruction.modifiers[-1], 0)
    w.put(d, w.op("sub" if w.has("to") else "add", 64, w.get(a, "u64"), base), "u64")


def parameter_pointer(w: Writer, variable: object, offset: int = 0, size: int = 0) -> str:
    """A function's parameters are in local memory, and the kernel's come with the launch."""
    if not isinstance(variable, Variable) or not 0 <= offset <= variable.size - size:
        raise UnknownInstructionError
    if variable.space == "argument":
        return w.at("%arguments", variable.offset + offset)
    return w.at("%frame", abi.LOCAL_START + variable.offset + offset)


def _pointer(w: Writer, operand: str, size: int, kind: int) -> str:
    if w.has("param"):
        name, _, offset = operand.strip("[]").partition("+")
        return parameter_pointer(w, w.instruction.scope[name], int(offset or "0", 0), size)
    return w.value(f"inttoptr i64 {w.checked('access', w.address(operand), size, kind)} to ptr")


@rules("ld ldu", _ACCESS)
def _load(w: Writer, d: str, source: str) -> None:
    bits, targets = width(w.type), elements(d)
    pointer = _pointer(w, source, bits // 8 * len(targets), abi.LOAD)
    for i, target in enumerate(targets):
        w.put(target, w.value(f"load i{bits}, ptr {w.at(pointer, i * bits // 8)}, align 1"))


@rules("st", _ACCESS)
def _store(w: Writer, target: str, a: str) -> None:
    bits, sources = width(w.type), elements(a)
    pointer = _pointer(w, target, bits // 8 * len(sources), abi.STORE)
    for i, source in enumerate(sources):
        w.emit(f"store i{bits} {w.get(source)}, ptr {w.at(pointer, i * bits // 8)}, align 1")


@rules("atom red", f"global shared add min max and or xor exch cas {_ORDERINGS}")
def _atomic(w: Writer, *operands: str) -> None:
    """On integers alone: floating-point atomics make results depend on the order of threads."""
    if "f" in w.type:
        raise UnknownInstructionError
    d, target, *sources = operands if w.instruction.name == "atom" else ("_", *operands)
    bits, new = width(w.type), w.get(sources[-1])
    pointer = _pointer(w, target, bits // 8, abi.ATOMIC)
    old = w.value(f"load i{bits}, ptr {pointer}, align 1")
    if w.has("cas"):
        new = w.select(w.op("icmp eq", bits, old, w.get(sources[0])), f"i{bits}", new, old)
    elif not w.has("exch"):
        new = combine(w, next(filter(w.has, ("add", "min", "max", "and", "or", "xor"))), old, new)
    w.emit(f"store i{bits} {new}, ptr {pointer}, align 1")
    w.put(d, old)


@rules("membar fence prefetch", f"global param tensormap L1 L2 L2::evict_last mbarrier_init cluster {_ORDERINGS}")
def _no_effect(w: Writer, *operands: str) -> None:
    """Memory is always coherent here, and has no caches to warm."""


@rules("cp", f"async shared global commit_group wait_group wait_all {_HINTS}")
def _copy_async(w: Writer, *operands: str) -> None:
    if not w.has("global"):
        commits, pending = {"commit_group": (1, -1), "wait_all": (1, 0)}.get(w.instruction.modifiers[1], (0, None))
        w.runtime("await_copies", "%state", commits, int(operands[0], 0) if pending is None else pending)
        return
    target, source, size, *rest = operands
    if int(size, 0) not in ((16,) if w.has("cg") else (4, 8, 16)):
        raise UnknownInstructionError
    (last,) = rest or [size]
    register = w.instruction.scope.get(last.lstrip("!"))
    if isinstance(register, Register) and register.type == "pred":  # `ignore-src`
        valid: Value = w.select(w.get(last, "pred"), "i64", 0, int(size, 0))
    else:
        valid = w.resize(w.get(last, "u32"), 32, 64)
    w.checked("copy_async", w.address(target, "shared"), w.address(source, "global"), int(size, 0), valid)
