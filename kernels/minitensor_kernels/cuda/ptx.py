"""`emit` for the GPU. A vector `Value` is several registers of one thread, and moves to memory 16 bytes at a time.

The instructions of Hopper alone are in `hopper`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value, ir_type

WARP = 32
ACCESS_BYTES = 16
AMPERE = 80  # the first architecture with cp.async, bfloat16, and the mma instructions used here
HOPPER = 90  # the only one with wgmma, and the first on which a kernel can start before the one ahead has ended
SWIZZLE_BYTES = 1024  # eight lines of 128 bytes, after which wgmma's swizzle repeats
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}


def _assembly(
    builder: ir.IRBuilder, text: str, results: Sequence[ir.Type], inputs: Sequence[ir.Value], kind: str
) -> Any:
    """`kind` is "pure", "warp" for an instruction that must stay out of branches, "memory", or "in place" for one on
    memory whose results are in the registers of its last inputs."""
    constraints = [f"={_CONSTRAINTS[str(result)]}" for result in results] + [_CONSTRAINTS[str(x.type)] for x in inputs]
    if kind == "in place":
        constraints[-len(results) :] = map(str, range(len(results)))
    returned = ir.VoidType() if not results else results[0] if len(results) == 1 else ir.LiteralStructType(results)
    signature = ir.FunctionType(returned, [x.type for x in inputs])
    clobbers = ["~{memory}"] if kind in ("memory", "in place") else []
    call = builder.asm(signature, text, ",".join(constraints + clobbers), inputs, side_effect=kind != "pure")
    call.attributes.add("readnone" if kind == "pure" else "convergent")
    return call


def _by_lane(builder: ir.IRBuilder, function: Callable[..., ir.Value], *operands: ir.Value) -> ir.Value:
    if not isinstance(operands[0].type, ir.VectorType):
        return function(*operands)
    index = ir_type("int32")
    lanes = [function(*(builder.extract_element(x, index(i)) for x in operands)) for i in range(operands[0].type.count)]
    return _gathered(builder, lanes)


def _gathered(builder: ir.IRBuilder, lanes: Sequence[ir.Value]) -> ir.Value:
    if len(lanes) == 1:
        return lanes[0]
    vector = ir.Constant(ir.VectorType(lanes[0].type, len(lanes)), ir.Undefined)
    for place, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, ir_type("int32")(place))
    return vector


def _libdevice(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    def call(*scalars: ir.Value) -> ir.Value:
        kind = scalars[0].type
        symbol = f"__nv_{name}{'f' if isinstance(kind, ir.FloatType) else ''}"
        signature = ir.FunctionType(kind, [kind] * len(scalars))
        return builder.call(
            builder.module.globals.get(symbol) or ir.Function(builder.module, signature, symbol), scalars
        )

    return _by_lane(builder, call, *operands)


class Builder(ir.IRBuilder):
    def fmul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """With its rounding spelled out, neither NVVM nor ptxas may fuse it with an addition."""

        def multiply(x: ir.Value, y: ir.Value) -> ir.Value:
            return _assembly(
                self, f"mul.rn.f{32 if isinstance(x.type, ir.FloatType) else 64} $0, $1, $2;", [x.type], [x, y], "pure"
            )

        return _by_lane(self, multiply, a, b)

    def frem(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return _libdevice(self, "fmod", a, b)

    def fneg(self, a: ir.Value) -> ir.Value:
        """NVVM reads an older LLVM IR, which has no such instruction."""
        return _by_lane(self, lambda x: self.fsub(x.type(-0.0), x), a)


class Thread(Code):
    """The code of one thread of a kernel, whose grid and blocks are one-dimensional."""

    def __init__(self, builder: Builder, architecture: int, fast_maths: bool) -> None:
        super().__init__(builder)
        self.fast_maths = fast_maths  # whether expressions take the forms in `maths`
        self.architecture = architecture  # 90 for sm_90
        self.index, self.block = (
            self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", result="int32") for name in ("tid", "ctaid")
        )
        self.lane, self.warp = self.index & (WARP - 1), self.index >> 5
        self.has_waited = False  # for the kernel ahead

    def instruction(
        self, text: str, results: Sequence[str] = (), inputs: Sequence[Value] = (), kind: str = "memory"
    ) -> list[Value]:
        """Inline PTX, whose $0, $1, ... are results of these dtypes and then the inputs. See `_assembly` for `kind`."""
        call = _assembly(self.builder, text, [*map(ir_type, results)], [x.ir for x in inputs], kind)
        registers = [call] if len(results) == 1 else [self.builder.extract_value(call, i) for i in range(len(results))]
        return [Value(self, register, dtype) for register, dtype in zip(registers, results, strict=True)]

    def _convert(self, text: str, value: Value, dtype: str) -> Value:
        return value.like(
            _by_lane(self.builder, lambda x: _assembly(self.builder, text, [ir_type(dtype)], [x], "pure"), value.ir),
            dtype,
        )

    def lanes_of(self, value: Value) -> list[Value]:
        return [value] if value.lanes == 1 else [value.shuffle(value, [lane]) for lane in range(value.lanes)]

    def vector(self, lanes: Sequence[Value]) -> Value:
        return Value(self, _gathered(self.builder, [lane.ir for lane in lanes]), lanes[0].dtype, len(lanes))

    # Arithmetic

    def lane_numbers(self, lanes: int, dtype: str = "int64") -> Value:
        return self.value(0, dtype) if lanes == 1 else super().lane_numbers(lanes, dtype)

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        lanes = max(argument.lanes for argument in arguments)
        values = [argument.splat(lanes) for argument in arguments]
        return values[0].like(_libdevice(self.builder, name, *(value.ir for value in values)))

    def widen(self, half: Value) -> Value:
        if half.dtype == "float16":
            return self._convert("cvt.f32.f16 $0, $1;", half, "float32")
        if half.lanes % 2:
            return super().widen(half)
        pairs = Value(self, self.builder.bitcast(half.ir, ir_type("int32", half.lanes // 2)), "int32", half.lanes // 2)
        return self.vector([x for pair in self.lanes_of(pairs) for x in (pair << 16, pair & -65536)]).bits("float32")

    def narrow(self, value: Value, dtype: str) -> Value:
        if dtype == "bfloat16" and self.architecture < AMPERE:
            return super().narrow(value, dtype)
        if value.lanes % 2 or self.architecture < AMPERE:
            return self._convert(f"cvt.rn.{PTX_TYPES[dtype]}.f32 $0, $1;", value, dtype)
        lanes = self.lanes_of(value)
        pairs = [self.pack(lanes[at], lanes[at + 1], dtype) for at in range(0, value.lanes, 2)]
        return value.like(self.builder.bitcast(self.vector(pairs).ir, ir_type(dtype, value.lanes)), dtype)

    def pack(self, low: Value, high: Value, dtype: str) -> Value:
        """Two float32 values, rounded to half precision, as one word."""
        return self.instruction(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;", ["int32"], [low, high], "pure")[0]

    def to_tf32(self, word: Value) -> Value:
        """Round to the nearest. From sm_90, ties to even take one instruction where ties away take two."""
        return self._convert(
            f"cvt.{'rn' if self.architecture >= HOPPER else 'rna'}.tf32.f32 $0, $1;", word.bits("float32"), "int32"
        )

    def high_product(self, a: Value, b: Value) -> Value:
        """The upper half of an unsigned 32-bit product."""
        return self.instruction("mul.hi.u32 $0, $1, $2;", ["int32"], [a, b], "pure")[0]

    # Memory. An int64 address is global and an int32 one is shared. Vectors must be aligned, up to 16 bytes.

    def shared_memory(self) -> Value:
        module, name = self.builder.module, "shared_memory"
        if name not in module.globals:
            ir.GlobalVariable(module, ir.ArrayType(ir_type("int8"), 0), name, _SHARED).align = SWIZZLE_BYTES
        return Value(self, self.builder.ptrtoint(module.globals[name], ir_type("int32")), "int32")

    def _pieces(self, address: Value, dtype: str, lanes: int) -> list[tuple[ir.Value, int]]:
        """A pointer and a size for each access. Small elements travel as 32-bit words."""
        size = min(ITEMSIZE[dtype] * lanes, ACCESS_BYTES)
        kind = (
            ir_type(dtype, size // ITEMSIZE[dtype]) if size < 4 or ITEMSIZE[dtype] >= 4 else ir_type("int32", size // 4)
        )
        pointer = kind.as_pointer(_GLOBAL if address.dtype == "int64" else _SHARED)
        return [
            (self.builder.inttoptr((address + at).ir, pointer), size) for at in range(0, ITEMSIZE[dtype] * lanes, size)
        ]

    def _opaque(self, piece: ir.Value, dtype: str, size: int) -> ir.Value:
        """NVVM must not see the small elements in an access's words, or it would split the access."""
        if size >= 4 > ITEMSIZE[dtype]:
            return self._convert("mov.b32 $0, $1;", Value(self, piece, "int32", size // 4), "int32").ir
        return piece

    def load(self, address: Value, dtype: str = "int64", lanes: int = 1, mask: Value | None = None) -> Value:
        assert mask is None, "a thread branches instead"
        if dtype == "bool":
            return self.load(address, "uint8", lanes) != 0
        if address.lanes > 1:
            return self.vector([self.load(one, dtype) for one in self.lanes_of(address)])
        elements = []
        for pointer, size in self._pieces(address, dtype, lanes):
            count = size // ITEMSIZE[dtype]
            words = self._opaque(self.builder.load(pointer, align=size), dtype, size)
            piece = self.builder.bitcast(words, ir_type(dtype, count))
            elements += self.lanes_of(Value(self, piece, dtype, count))
        return self.vector(elements)

    def store(self, address: Value, value: Value | int, mask: Value | None = None) -> None:
        assert mask is None, "a thread branches instead"
        value = self.value(value)
        elements = self.lanes_of(value.to("uint8") if value.dtype == "bool" else value)
        if address.lanes > 1:
            for one, element in zip(self.lanes_of(address), elements, strict=True):
                self.store(one, element)
            return
        for place, (pointer, size) in enumerate(self._pieces(address, elements[0].dtype, value.lanes)):
            count = size // ITEMSIZE[value.dtype]
            piece = self.vector(elements[place * count : (place + 1) * count])
            words = self._opaque(self.builder.bitcast(piece.ir, pointer.type.pointee), piece.dtype, size)
            self.builder.store(words, pointer, align=size)

    def report_fault(self, record: Sequence[Value], value: Value) -> None:
        """Leave a tag and the offending value for the host. Of several faults, any one may be what it finds."""
        address, tag = record
        self.store(address, self.vector([tag, value.to("int64")]))

    def copy_async(self, shared: Value, source: Value, wanted: Value) -> None:
        """Start copying 16 bytes, or 16 zeros if they are not wanted."""
        size = wanted.to("int32") * ACCESS_BYTES
        self.instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], [shared, source, size], "memory")

    def commit_copies(self) -> None:
        self.instruction("cp.async.commit_group;")

    def wait_for_copies(self, pending_groups: int) -> None:
        self.instruction(f"cp.async.wait_group {pending_groups};")

    # Threads working together

    def wait_for_kernel_ahead(self) -> None:
        """Until it has ended; the next may be set up meanwhile. Nothing may touch global memory before this.

        A kernel starts with this, unless its builder calls it later.
        """
        self.has_waited = True
        if self.architecture >= HOPPER:
            self.instruction("griddepcontrol.wait;")
            self.instruction("griddepcontrol.launch_dependents;")

    def barrier(self) -> None:
        self.instruction("bar.sync 0;")

    def _shuffle(self, value: Value, mode: str, operand: Value) -> Value:
        if value.lanes > 1:
            return self.vector([self._shuffle(lane, mode, operand) for lane in self.lanes_of(value)])
        if ITEMSIZE[value.dtype] == 8:
            word = value.bits("uint64")
            low, high = (self._shuffle(half.to("uint32"), mode, operand).to("uint64") for half in (word, word >> 32))
            return (low | (high << 32)).bits(value.dtype)
        word = value.bits("int32") if ITEMSIZE[value.dtype] == 4 else value.to("int32")
        (word,) = self.instruction(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", ["int32"], [word, operand], "warp")
        return word.bits(value.dtype) if ITEMSIZE[value.dtype] == 4 else word.to(value.dtype)

    def from_partner(self, value: Value, distance: int) -> Value:
        """The value that the lane whose number differs by this bit holds."""
        return self._shuffle(value, "bfly", self.value(distance, "int32"))

    def from_lane(self, value: Value, lane: Value) -> Value:
        return self._shuffle(value, "idx", lane)

    def warp_barrier(self) -> None:
        self.instruction("bar.warp.sync -1;")

    def ballot(self, condition: Value) -> Value:
        """A bit for each lane in which it holds."""
        text = "{ .reg .pred holds; setp.ne.b32 holds, $1, 0; vote.sync.ballot.b32 $0, holds, -1; }"
        return self.instruction(text, ["int32"], [condition.to("int32")], "warp")[0]

    def count_ones(self, word: Value) -> Value:
        return self.instruction("popc.b32 $0, $1;", ["int32"], [word], "pure")[0]

    def count_before(self, lanes: Value) -> Value:
        """How many of a ballot's lanes come before this one."""
        return self.count_ones(lanes & ~(self.value(-1, "int32") << self.lane))

    def load_matrices(self, address: Value, transposed: bool) -> list[Value]:
        """Four 8 x 8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m."""
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0,$1,$2,$3}}, [$4];"
        return self.instruction(text, ["int32"] * 4, [address], "memory")

    def multiply_tiles(self, dtype: str, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        """sums[16, 8] + a[16, k] @ b[k, 8] on the tensor cores, where k is 32 bytes. float32 is read as TF32."""
        shape, kind = ("m16n8k8", "tf32") if dtype == "float32" else ("m16n8k16", PTX_TYPES[dtype])
        text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "
        text += "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
        return self.instruction(text, ["float32"] * 4, [*a, *b, *sums], "warp")
