"""Writes the LLVM IR of one thread's function. Values are IR text, and a register is 64 raw bits in the frame."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from minitensor_kernels.cuda.emulator import abi
from minitensor_kernels.cuda.emulator.parser import (
    Function,
    Instruction,
    Module,
    Register,
    Variable,
    elements,
    literal,
    width,
)

CARRY = Register(-1, "pred")
SPACES = {
    "shared": abi.SHARED << abi.REGION_BITS,
    "shared::cluster": abi.SHARED << abi.REGION_BITS,
    "local": abi.LOCAL << abi.REGION_BITS,
}
_RANK, _UNFINISHED = Register(abi.RANK, "u32"), Register(abi.UNFINISHED, "u32")

Value = str | int
Rule = TypeVar("Rule", bound=Callable[..., None])


class UnknownInstructionError(Exception):
    pass


class Rules:
    """Functions `rule(writer, *operands)` by instruction name, each with the modifiers that it takes into account."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[Callable[..., None], set[str]]] = {}

    def __call__(self, names: str, modifiers: str = "") -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.by_name.update(dict.fromkeys(names.split(), (rule, set(modifiers.split()))))
            return rule

        return register


class _Store(NamedTuple):
    register: Register
    value: Value


def _wgmma_registers(module: Module) -> tuple[set[object], set[object]]:
    """Those that some wgmma names, and those that its sums may reach by moves."""
    named, reached, moves = set[object](), list[object](), defaultdict[object, list[object]](list)
    for each in (x for function in module.functions.values() for x in function.body if isinstance(x, Instruction)):
        if "mma_async" in each.modifiers:
            sums, left = (elements(operand) if operand[0] == "{" else [] for operand in each.operands[:2])
            named.update(each.scope[name] for name in sums + left if name in each.scope)
            reached += (each.scope[name] for name in sums if name in each.scope)
        elif each.name == "mov" and len(each.operands) == 2 and all(name in each.scope for name in each.operands):
            moves[each.scope[each.operands[1]]].append(each.scope[each.operands[0]])
    for register in reached:
        reached += moves.pop(register, [])
    return named, set(reached)


class Writer:
    # What is being translated.
    function: Function
    instruction: Instruction
    line: int

    def __init__(self, module: Module) -> None:
        self.module = module
        self.declarations: set[str] = set()
        self.resume_points = 0
        self.known: dict[Register, Value] = {}  # the registers whose values are at hand in this block
        self.return_sites: dict[str, list[str]] = {name: [] for name in module.functions}
        self.frame_bytes = abi.LOCAL_START + module.sizes["local"] + -module.sizes["local"] % 8
        self._offsets: dict[int, int] = {number: 8 * number for number in range(len(abi.SPECIAL_REGISTERS))}
        self._held, self.sums = _wgmma_registers(module)
        self._code: list[str | _Store] = []
        self._names = 0

    @property
    def type(self) -> str:
        """The instruction's last type, which is that of its sources."""
        return self.instruction.types[-1]

    def has(self, modifier: str) -> bool:
        return modifier in self.instruction.modifiers

    def body(self) -> str:
        """A register that is never loaded lives only within blocks, and so needs no stores."""
        lines = []
        for number, line in enumerate(self._code):
            if isinstance(line, str):
                lines.append(line)
            elif (offset := self._offsets.get(line.register.number)) is not None:
                lines.append(f"%s{number} = getelementptr i8, ptr %frame, i64 {offset}")
                lines.append(f"store i64 {line.value}, ptr %s{number}")
        return "\n".join(lines)

    # IR

    def emit(self, line: str) -> None:
        self._code.append(line)

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def value(self, expression: str) -> str:
        name = f"%{self.fresh()}"
        self.emit(f"{name} = {expression}")
        return name

    def op(self, name: str, bits: int, a: Value, b: Value) -> str:
        return self.value(f"{name} i{bits} {a}, {b}")

    def select(self, condition: Value, kind: str, a: Value, b: Value) -> str:
        return self.value(f"select i1 {condition}, {kind} {a}, {kind} {b}")

    def resize(self, value: Value, old: int, new: int, signed: bool = False) -> Value:
        how = "trunc" if new < old else "sext" if signed else "zext"
        return value if old == new else self.value(f"{how} i{old} {value} to i{new}")

    def at(self, base: str, offset: Value) -> str:
        return self.value(f"getelementptr i8, ptr {base}, i64 {offset}")

    def call(self, name: str, result: str, *arguments: str) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join(each.split()[0] for each in arguments)})")
        return self.value(f"call {result} @{name}({', '.join(arguments)})")

    def intrinsic(self, name: str, kind: str, *values: Value) -> str:
        suffix = {"float": "f32", "double": "f64"}.get(kind, kind)
        return self.call(f"llvm.{name}.{suffix}", kind, *(f"{kind} {value}" for value in values))

    def begin(self, label: str) -> None:
        """Fall into a block that can also be reached from elsewhere."""
        self.emit(f"br label %{label}\n{label}:")
        self.known = {}

    def leave(self, terminator: str) -> None:
        self.emit(f"{terminator}\n{self.fresh()}:")

    def runtime(self, name: str, *arguments: Value) -> str:
        return self.call(f"minitensor_emulator_{name}", "i64", *(f"i64 {each}" for each in arguments))

    def checked(self, name: str, *arguments: Value) -> str:
        """Call a function of the runtime that returns 0 once it has recorded a fault."""
        result, fine = self.runtime(name, "%state", self.line, *arguments), self.fresh()
        self.emit(f"br i1 {self.op('icmp eq', 64, result, 0)}, label %fault, label %{fine}\n{fine}:")
        return result

    # Operands

    def register(self, operand: str) -> Register:
        register = self.instruction.scope[operand]
        if not isinstance(register, Register):
            raise UnknownInstructionError
        return register

    def slot(self, register: Register) -> int:
        """Its offset in the frame."""
        if register.number not in self._offsets:
            self._offsets[register.number] = self.frame_bytes
            self.frame_bytes += 8
        return self._offsets[register.number]

    def load(self, register: Register) -> Value:
        if register not in self.known:
            self.known[register] = self.value(f"load i64, ptr {self.at('%frame', self.slot(register))}")
        return self.known[register]

    def _require_finished(self, register: Register) -> None:
        """See `warpgroups`."""
        is_finished = self.op("icmp slt", 64, self.load(register), self.load(_UNFINISHED))
        self.checked("require", self.resize(is_finished, 1, 64), abi.STILL_MULTIPLYING)

    def store(self, register: Register, value: Value) -> None:
        self.known[register] = value
        self._code.append(_Store(register, value))

    def get(self, operand: str, type_name: str | None = None) -> Value:
        """An operand's bits, as an integer as wide as the type."""
        type_name = type_name or self.type
        if operand[0] == "!":
            return self.op("xor", 1, self.get(operand[1:], "pred"), 1)
        if operand[0] in "-0123456789":
            return literal(operand, type_name)
        if operand == "WARP_SZ":
            return 32
        match self.instruction.scope[operand]:
            case Register() as register:
                if register in self.sums:
                    self._require_finished(register)
                return self.resize(self.load(register), 64, width(type_name))
            case Variable("constant", offset):
                return abi.CONSTANT << abi.REGION_BITS | offset
            case Variable("argument", offset):
                return abi.ARGUMENT << abi.REGION_BITS | offset
            case Variable("shared", offset) if self.module.cluster > 1:
                address = self.op("or", 64, self.op("shl", 64, self.load(_RANK), abi.RANK_SHIFT), offset)
                return self.resize(address, 64, width(type_name))
            case Variable("shared" | "local", offset):
                return offset
        raise UnknownInstructionError

    def put(self, operand: str, value: Value, type_name: str | None = None) -> None:
        if operand == "_":
            return
        type_name, register = type_name or self.type, self.register(operand)
        if register in self._held:
            self._require_finished(register)
        self.store(register, self.resize(value, width(type_name), 64, type_name[0] == "s"))

    def address(self, operand: str, space: str | None = None) -> Value:
        """The generic address of `[base+offset]`, which is in the instruction's state space unless one is given."""
        base, _, offset = operand.strip("[]").partition("+")
        address = self.op("add", 64, self.get(base, "u64"), int(offset or "0", 0))
        space = space or next(filter(self.has, SPACES), "global")
        if space in SPACES:
            return self.op("or", 64, self.op("and", 64, address, 0xFFFFFFFF), SPACES[space])
        return address
