"""Places in sorted rows, and the places at which a mask holds."""

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import GRAIN, StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, select
from minitensor_kernels.expression import Buffer
from minitensor_kernels.ordering import bisect

_SEARCHES = 32  # that are under way at once
_BLOCK = 32  # elements of a mask that are skipped at once if none holds


def add_search(plan: StagedPlan, out: Buffer, sequence: Buffer, values: Buffer, right: bool) -> None:
    length = sequence.shape[1]
    arguments = [out.address, sequence.address, values.address, out.numel, out.shape[1], length]
    kernel = Kernel("cpu.searching", "build_search", (out.dtype, sequence.dtype, right))
    plan.add_stage(kernel, arguments, 4 * out.numel * length.bit_length(), out.numel)


def build_search(out_dtype: str, dtype: str, right: bool) -> ir.Module:
    module, size = ir.Module(), ITEMSIZE[dtype]
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        out, sequence, values, count, width, length = code.words(args, 6)
        done, end = code.variable(count * part // parts), count * (part + 1) // parts
        with code.as_long_as(lambda: done.value < end):
            row = done.value // width
            stop = emit.least((row + 1) * width, end)

            def step(index: Value, mask: Value | None) -> None:
                wanted = code.load(values + index * size, dtype, _SEARCHES, mask)
                found = bisect(sequence + row * length * size, length, dtype, wanted, right)
                code.store(out + index * ITEMSIZE[out_dtype], found.to(out_dtype), mask)

            code.sweep(done.value, stop, _SEARCHES, step)
            done.value = stop
    return module


def add_true_places(plan: StagedPlan, out: Buffer, mask: Buffer) -> None:
    """Each chunk but the last is counted first, so that all know where to start."""
    chunks = max(1, min(plan.threads, (mask.numel // 8 + out.numel) // GRAIN))
    chunk = layout.round_up(layout.ceil_div(mask.numel, chunks), _BLOCK)
    counts = out  # which nothing reads, if there is one chunk
    if chunks > 1:
        chunks = layout.ceil_div(mask.numel, chunk)
        (counts,) = plan.reduce("add", [mask.restride([chunks - 1, chunk], [chunk, 1]).to("int64")], [1])
    arguments = [out.address, out.numel, mask.address, mask.numel, counts.address, chunks, chunk]
    plan.add_stage(Kernel("cpu.searching", "build_true_places"), arguments, mask.numel + 8 * out.numel, chunks)


def _set_bits_table(code: emit.Code) -> Value:
    """For each byte, eight more that list its set bits."""
    rows = [sum(bit << 8 * at for at, bit in enumerate(b for b in range(8) if byte >> b & 1)) for byte in range(256)]
    word = emit.ir_type("int64")
    table = ir.GlobalVariable(code.builder.module, ir.ArrayType(word, 256), "set_bits")
    table.initializer, table.global_constant = ir.Constant(table.value_type, rows), True
    return Value(code, code.builder.ptrtoint(table, word), "int64")


def build_true_places() -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        out, room, mask, length, counts, chunks, chunk = code.words(args, 7)
        table = _set_bits_table(code)
        with code.loop(chunks * part // parts, chunks * (part + 1) // parts) as number:
            found, is_last = code.variable(0), number == chunks - 1
            with code.loop(0, number) as earlier:
                found.value += code.load(counts + earlier * 8)
            limit = code.variable(room)
            with code.when(~is_last):
                limit.value = emit.least(found.value + code.load(counts + number * 8), room)

            def write(index: Value, bits: Value, is_near_limit: bool) -> None:
                """Whole vectors, of which the next overwrites the lanes that were not needed."""
                for at in range(0, _BLOCK, 8):
                    byte = bits >> at & 255
                    places = code.load(table + byte * 8, "uint8", 8).to("int64") + (index + at)
                    fits = code.lane_numbers(8) < limit.value - found.value if is_near_limit else None
                    code.store(out + found.value * 8, places, fits)
                    found.value += code.intrinsic("ctpop", byte)

            def step(index: Value, lanes: Value | None) -> None:
                bits = code.load(mask + index, "bool", _BLOCK, lanes).as_bits()
                with code.when(bits != 0), code.either(found.value + _BLOCK > limit.value) as (near, far):
                    with near:
                        write(index, bits, True)
                    with far:
                        write(index, bits, False)

            code.sweep(number * chunk, emit.least((number + 1) * chunk, length), _BLOCK, step)
            with code.loop(found.value, select(is_last, room, 0)) as place:
                code.store(out + place * 8, length)
    return module
