"""PTX text as functions, instructions and the names in scope at each."""

import itertools
import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

from minitensor_kernels.cuda.driver import CudaError
from minitensor_kernels.cuda.emulator.abi import SPECIAL_REGISTERS

_NOISE = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\s[^\n]*", re.MULTILINE | re.DOTALL)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_MODULE_VARIABLE = re.compile(r"(?<![\w.])\.(?:global|const|shared)\s[^;]*")
_VARIABLE = re.compile(
    r"\.(\w+)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+(?:\.ptr\b.*\s)?([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=\s*(.*))?", re.DOTALL
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{.*?\}|\(.*?\)|\[.*?\]|[^,]+")
_NAME = re.compile(r"cp\.async\.(?:bulk|mbarrier)|barrier\.cluster|fence\.proxy\.async|\w+")
_TYPE = re.compile(r"pred|[bus](8|16|32|64)|f(16|32|64)|bf16|tf32|b?f16x2")


class Register(NamedTuple):
    number: int
    type: str


class Variable(NamedTuple):
    space: str  # "shared", "local", "constant", or "argument" for a parameter of the kernel
    offset: int
    size: int


class Label(NamedTuple):
    number: int


Scope = ChainMap[str, Register | Variable | Label]


class Instruction(NamedTuple):
    text: str
    guard: str | None
    name: str
    modifiers: list[str]  # without the types
    types: list[str]
    operands: list[str]
    scope: Scope


@dataclass
class Function:
    name: str
    start: Label
    return_site: Register
    parameters: list[Variable]
    results: list[Variable]
    body: list[Instruction | Label] = field(default_factory=list)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)


def width(type_name: str) -> int:
    """In bits."""
    return 1 if type_name == "pred" else 32 if type_name.endswith("x2") else int(type_name.lstrip("bfstu"))


def elements(operand: str) -> list[str]:
    """The parts of `{a,b}` or `(a,b)`. Any other operand is its own only part."""
    return [part for part in operand.strip("{}()").split(",") if part]


def literal(text: str, type_name: str) -> int:
    """The bits of a constant."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        if type_name not in ("f32", "f64") or 4 * len(text[2:]) == width(type_name):
            return int(text[2:], 16)
        (number,) = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))
    elif type_name in ("f32", "f64"):
        number = float(text)
    else:
        return int(text.rstrip("U"), 0) % (1 << width(type_name))
    return int.from_bytes(struct.pack(">f" if type_name == "f32" else ">d", number))


class Module:
    """The functions of a PTX file, and where its variables lie. Functions do not recurse, so each has one frame."""

    def __init__(self, ptx: str, kernel_name: str) -> None:
        self._numbers = itertools.count(len(SPECIAL_REGISTERS))
        self._globals: Scope = ChainMap({name: Register(i, "u32") for i, name in enumerate(SPECIAL_REGISTERS)})
        self._dynamic: list[tuple[str, int]] = []
        self.sizes = {"shared": 0, "local": 0, "constant": 0, "argument": 0}
        self.constants = bytearray()
        self.functions: dict[str, Function] = {}
        self.max_threads: int | None = None
        self.cluster = 1

        ptx, position = _NOISE.sub("", ptx), 0
        target = re.search(r"\.target\s+sm_(\d+)", ptx)
        self.target = int(target[1]) if target else 0
        while header := _HEADER.search(ptx, position):
            for declaration in _MODULE_VARIABLE.findall(ptx, position, header.start()):
                self._declare(declaration, self._globals)
            position = header.end() if header[6] == ";" else self._function(header, ptx, kernel_name)
        if kernel_name not in self.functions:
            raise CudaError(f"the PTX has no kernel called {kernel_name}")
        self.kernel = self.functions[kernel_name]
        self._place("shared", 0, max((alignment for _, alignment in self._dynamic), default=1))
        for name, _ in self._dynamic:
            self._globals[name] = Variable("shared", self.sizes["shared"], 0)

    def add_constants(self, data: bytes) -> int:
        """Put words in constant memory, and return their offset."""
        offset = self._place("constant", len(data), 4).offset
        self.constants += bytes(offset - len(self.constants)) + data
        return offset

    def _place(self, space: str, size: int, alignment: int) -> Variable:
        offset = self.sizes[space] + -self.sizes[space] % alignment
        self.sizes[space] = offset + size
        return Variable(space, offset, size)

    def _declare(self, text: str, scope: Scope, space: str | None = None) -> Variable:
        match = _VARIABLE.fullmatch(text.strip())
        if not match:
            raise CudaError(f"the emulator does not know the PTX declaration `{text.strip()}`")
        declared, alignment, type_name, name, count, initial = match.groups()
        space = space or {"param": "local", "global": "constant", "const": "constant"}.get(declared, declared)
        item = width(type_name) // 8
        values = elements("".join(initial.split())) if initial else []
        variable = self._place(space, item * int(count or len(values) or count is None), int(alignment or item))
        if space == "shared" and count == "":
            self._dynamic.append((name, int(alignment or item)))
        elif space == "constant":
            data = b"".join(literal(value, type_name).to_bytes(item, "little") for value in values)
            self.constants += bytes(variable.offset - len(self.constants)) + data.ljust(variable.size, b"\0")
        scope[name] = variable
        return variable

    def _declare_registers(self, text: str, scope: Scope) -> None:
        _, type_name, names = text.replace(".reg", ".reg ", 1).split(None, 2)
        for name in names.replace(" ", "").split(","):
            stem, _, count = name.rstrip(">").partition("<")
            for full_name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                scope[full_name] = Register(next(self._numbers), type_name[1:])

    def _function(self, header: re.Match[str], ptx: str, kernel_name: str) -> int:
        """Read a function, and return where it ends."""
        _, results, name, parameters, attributes, _ = header.groups("")
        scope, space = self._globals.new_child(), "argument" if name == kernel_name else None
        if space and (bound := re.search(r"\.(?:max|req)ntid\s+(\d+)(?:,\s*(\d+))?(?:,\s*(\d+))?", attributes)):
            x, y, z = map(int, bound.groups("1"))
            self.max_threads = x * y * z
        if space and (cluster := re.search(r"\.reqnctapercluster\s+(\d+)([\d\s,]*)", attributes)):
            if set(re.findall(r"\d+", cluster[2])) - {"1"}:
                raise CudaError(f"the emulator knows only clusters along x, and {name} has `{cluster[0].strip()}`")
            self.cluster = int(cluster[1])
        function = self.functions[name] = Function(
            name,
            Label(next(self._numbers)),
            Register(next(self._numbers), "u32"),
            [self._declare(text, scope, space) for text in parameters.split(",") if text.strip()],
            [self._declare(text, scope) for text in results.split(",") if text.strip()],
        )
        position, depth, latest_label = header.end(), 1, ""
        while depth:
            statement = _STATEMENT.match(ptx, position)
            if not statement:
                raise CudaError(f"the PTX of {name} ends inside a block")
            position, (brace, label, text) = statement.end(), statement.groups("")
            text = " ".join(text.split())
            if brace:
                scope, depth = (scope.new_child(), depth + 1) if brace == "{" else (scope.parents, depth - 1)
            elif label:
                scope[label] = place = Label(next(self._numbers))
                function.body.append(place)
                latest_label = label
            elif text.startswith(".branchtargets"):
                function.branch_tables[latest_label] = text.replace(",", " ").split()[1:]
            elif text.startswith(".reg"):
                self._declare_registers(text, scope)
            elif text.startswith("."):
                if not text.startswith(".pragma"):
                    self._declare(text, scope)
            elif text:
                function.body.append(_instruction(text, scope))
        return position


def _instruction(text: str, scope: Scope) -> Instruction:
    match = _INSTRUCTION.fullmatch(text)
    if not match:
        raise CudaError(f"the emulator cannot read the PTX `{text}`")
    guard, opcode, operands = match.groups()
    name = _NAME.findall(opcode)[0]
    suffixes = opcode.removeprefix(name).replace("::cta", "").split(".")[1:]
    types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
    modifiers = [suffix for suffix in suffixes if suffix not in types]
    return Instruction(text, guard, name, modifiers, types, _OPERAND.findall(operands.replace(" ", "")), scope)
