"""A radix sort of 64-bit words, from the most significant digit. Short stretches end in a sorting network.

A word has a key in its high bits and the element's index in its low ones. So no two are equal, and since words of one
key arrive in order and every pass is stable, only the keys need digits.
"""

from collections.abc import Callable

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.emit import Code, Value, select

DIGIT_BITS = 11  # the most, with which the counters and each bucket's next line stay in the caches
LANES = 8

Digit = Callable[[Value], Value]


def leading_zeros(word: Value) -> Value:
    """Of a uint64."""
    return word.code.call("llvm.ctlz.i64", word, word.code.value(False, "bool"), result="uint64")


def extremes(start: Value, stop: Value, read: Callable[[Value, Value | None], Value]) -> tuple[Value, Value]:
    """The least and the greatest of the uint64 that `read(index, mask)` gives."""
    code = start.code
    low, high = (code.variable(code.value(end, "uint64").splat(LANES)) for end in (-1, 0))

    def step(index: Value, mask: Value | None) -> None:
        words = read(index, mask)
        for variable, pick in ((low, emit.least), (high, emit.greatest)):
            variable.value = pick(variable.value, words if mask is None else select(mask, words, variable.value))

    code.sweep(start, stop, LANES, step)
    return low.value.fold(emit.least), high.value.fold(emit.greatest)


def count_digits(words: Value, start: Value, stop: Value, digit: Digit, counts: Value, buckets: Value) -> None:
    """`counts` has room for a uint32 for each digit, in whole vectors."""
    code = words.code
    with code.loop(0, buckets, LANES) as bucket:
        code.store(counts + bucket * 4, code.value(0, "uint32").splat(LANES))
    with code.loop(start, stop) as index:
        counter = counts + digit(code.load(words + index * 8, "uint64")).to("int64") * 4
        code.store(counter, code.load(counter, "uint32") + 1)


def deal(words: Value, start: Value, stop: Value, digit: Digit, places: Value, dealt: Value) -> None:
    """Move each word to the next place of its bucket, and leave in `places` where each bucket ends."""
    code = words.code
    with code.loop(start, stop) as index:
        word = code.load(words + index * 8, "uint64")
        counter = places + digit(word).to("int64") * 4
        place = code.load(counter, "uint32")
        code.store(counter, place + 1)
        code.store(dealt + place.to("int64") * 8, word)


def _network(code: Code, words: Value, count: Value, size: int) -> None:
    """Batcher's bitonic sort of up to `size` words, in registers. They are compared as signed, which AVX2 can do."""
    lanes = min(target.host().vector_bytes // 8, size)
    masks = [code.lane_numbers(lanes) < count - at for at in range(0, size, lanes)]
    rows = [
        select(mask, code.load(words + row * lanes * 8, "int64", lanes, mask), -1) ^ -(2**63)
        for row, mask in enumerate(masks)
    ]
    for level in range(1, size.bit_length()):
        # Each word first meets its mirror image in a run of twice the length, and then ever nearer neighbours.
        for flipped in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            top = 1 << flipped.bit_length() - 1
            partners = [rows[row ^ flipped // lanes] for row in range(len(rows))]
            for row, partner in enumerate(partners):
                partner = partner.shuffle(partner, [lane ^ flipped % lanes for lane in range(lanes)])
                low, high = (code.intrinsic(pick, rows[row], partner) for pick in ("smin", "smax"))
                rows[row] = low.shuffle(high, [i + lanes * bool((row * lanes + i) & top) for i in range(lanes)])
    for row, mask in enumerate(masks):
        code.store(words + row * lanes * 8, rows[row] ^ -(2**63), mask)


def build() -> ir.Module:
    """`sort(words, spare, count, first, last, index_bits)`, where `spare` has room for as many words.

    It leaves out the buckets that hold none of the ranks from `first` up to `last`, which makes it a selection. The
    words of one key always end up side by side.
    """
    module, longest = ir.Module(), target.host().vector_bytes  # for a network, which then fills eight registers
    with emit.function(module, ENTRY, 6) as (code, (words, spare, count, first, last, index_bits)):
        for size in (longest // 8, longest // 4, longest // 2, longest):
            with code.when(count <= size):
                _network(code, words, count, size)
                code.builder.ret_void()

        zero, dropped = code.value(0), index_bits.to("uint64")
        low, high = extremes(zero, count, lambda index, mask: code.load(words + index * 8, "uint64", LANES, mask))
        low, span = low >> dropped << dropped, (high >> dropped) - (low >> dropped)
        with code.when(span != 0):
            bits = emit.least(62 - leading_zeros(count.to("uint64")), DIGIT_BITS)
            shift = emit.greatest(64 - leading_zeros(span), bits) - bits
            buckets = (span >> shift).to("int64") + 1
            ends = code.stack(buckets // 2 + LANES)

            def digit(word: Value) -> Value:
                return (word - low) >> shift + dropped

            count_digits(words, zero, count, digit, ends, buckets)
            total = code.variable(0, "uint32")
            with code.loop(0, buckets) as bucket:
                own = code.load(ends + bucket * 4, "uint32")
                code.store(ends + bucket * 4, total.value)
                total.value += own
            deal(words, zero, count, digit, ends, spare)
            code.call("memcpy", words, spare, count * 8)

            def end_of(bucket: Value) -> Value:
                return code.load(ends + bucket * 4, "uint32").to("int64")

            start, upcoming = code.variable(0), code.variable(0)
            with code.as_long_as(lambda: start.value < emit.least(last, count)):
                # Small buckets share a network.
                upcoming.value += 1
                with code.as_long_as(
                    lambda: (upcoming.value < buckets) & (end_of(upcoming.value) - start.value <= longest)
                ):
                    upcoming.value += 1
                at, end = start.value, end_of(upcoming.value - 1)
                with code.when((end > first) & (end - at > 1)):
                    code.call(ENTRY, words + at * 8, spare, end - at, first - at, last - at, index_bits, result=None)
                start.value = end
    return module
