"""The instructions of Hopper alone: mbarriers, copies by the tensor memory accelerator (TMA), clusters, and wgmma.

A matrix in shared memory consists of *lines* of 128 bytes, in which TMA and wgmma both permute the 16-byte chunks by
the line's number. A matrix with longer rows is cut into *strips* of such lines, which lie one after another.
"""

from __future__ import annotations

from collections.abc import Sequence

from minitensor_kernels import emit
from minitensor_kernels.cuda.driver import STUCK_TAG
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, PTX_TYPES, SWIZZLE_BYTES, WARP, Thread
from minitensor_kernels.emit import Value

WARPGROUP = 4 * WARP  # the threads that issue one wgmma
LINE_BYTES = 128
STRIP = LINE_BYTES // 2  # half-precision elements in a line
MBARRIER_BYTES = 8
MOST_SHARED_BYTES = 227 << 10
MOST_TRIES = 1 << 24  # of a wait. The hardware sleeps in each


def _operands(first: int, count: int) -> str:
    return "{" + ",".join(f"${place}" for place in range(first, first + count)) + "}"


def swizzled(strip: Value, line: Value, chunk: Value | int) -> Value:
    """The address of a chunk, in a strip that starts at a multiple of `SWIZZLE_BYTES`."""
    return strip + line * LINE_BYTES + ((line & 7) ^ chunk) * ACCESS_BYTES


# Roles


def is_elected(thread: Thread) -> Value:
    """True in one lane of a whole warp. Under this condition, unlike others, ptxas issues a copy without a loop."""
    text = "{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 $0, 1, 0, p;\n}"
    return thread.instruction(text, ["int32"], [], "warp")[0] != 0


def set_registers(thread: Thread, count: int, at_launch: int) -> None:
    """Give some of a warpgroup's registers to the block, or wait for more. The kernel must be given `resident`."""
    if count != at_launch:
        thread.instruction(f"setmaxnreg.{'inc' if count > at_launch else 'dec'}.sync.aligned.u32 {count};")


def named_barrier(thread: Thread, number: int, threads: int) -> None:
    """A barrier for this many threads. Number 0 is the whole block's."""
    thread.instruction(f"bar.sync {number}, {threads};")


def converge(thread: Thread) -> None:
    """Order the accesses of a warp's lanes, so that one of them may then arrive for all."""
    thread.instruction("bar.warp.sync 0xffffffff;")


def cluster_rank(thread: Thread) -> Value:
    return thread.instruction("mov.u32 $0, %cluster_ctarank;", ["int32"], [], "pure")[0]


def cluster_barrier(thread: Thread) -> None:
    """For all threads of the cluster that have not left."""
    thread.instruction("barrier.cluster.arrive;\nbarrier.cluster.wait;")


# mbarriers


class Mbarrier:
    """A phase ends when all its arrivals, and all the bytes that they announced, have come."""

    def __init__(self, thread: Thread, address: Value, fault_record: Value) -> None:
        self._thread, self.address, self._fault_record = thread, address, fault_record

    def initialise(self, arrivals: int) -> None:
        """From one thread, which then calls `publish_mbarriers`."""
        self._thread.instruction(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", [], [self.address])

    def arrive(self, rank: Value | None = None) -> None:
        """With a rank, at the same barrier of that block of the cluster."""
        if rank is None:
            self._thread.instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", [], [self.address])
            return
        remote = self._thread.instruction(
            "mapa.shared::cluster.u32 $0, $1, $2;", ["int32"], [self.address, rank], "pure"
        )
        self._thread.instruction("mbarrier.arrive.shared::cluster.b64 _, [$0];", [], remote)

    def arrive_expecting(self, nbytes: int) -> None:
        self._thread.instruction(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes};", [], [self.address])

    def _is_pending(self, parity: Value) -> Value:
        text = "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;\nselp.b32 $0, 1, 0, p;\n}"
        return self._thread.instruction(text, ["int32"], [self.address, parity])[0] == 0

    def wait(self, parity: Value | int, multiplying: bool = False) -> None:
        """For the end of a phase of this parity. A hang cannot be cancelled, so at last it reports one and leaves.

        A warp that may still be `multiplying` lets its products end before it leaves.
        """
        thread = self._thread
        parity, tries = thread.value(parity, "int32"), thread.variable(0, "int32")
        with thread.as_long_as(lambda: self._is_pending(parity)):
            tries.value += 1
            with thread.when(tries.value == MOST_TRIES):
                thread.store(self._fault_record, STUCK_TAG)
                if multiplying:
                    wait_for_products(thread, 0)
                thread.instruction("exit;")


def publish_mbarriers(thread: Thread) -> None:
    """After initialising them, and before the barrier of the block or the cluster that precedes their use."""
    thread.instruction("fence.mbarrier_init.release.cluster;")


class Ring:
    """Stages that producers fill and consumers empty, in turn. Each role makes its own, to keep its place in."""

    def __init__(self, thread: Thread, address: Value, stages: int, fault_record: Value) -> None:
        """The barriers take `Ring.size(stages)` bytes at `address`."""
        self._thread, self._address, self._stages, self._fault_record = thread, address, stages, fault_record
        self._stage, self._lap = thread.variable(0, "int32"), thread.variable(0, "int32")

    @staticmethod
    def size(stages: int) -> int:
        return 2 * stages * MBARRIER_BYTES

    @property
    def stage(self) -> Value:
        return self._stage.value

    def full(self, stage: Value | int) -> Mbarrier:
        return Mbarrier(self._thread, self._address + stage * MBARRIER_BYTES, self._fault_record)

    def empty(self, stage: Value | int) -> Mbarrier:
        return self.full(stage + self._stages)

    def initialise(self, producers: int, consumers: int) -> None:
        """With the number of arrivals from each side."""
        for stage in range(self._stages):
            self.full(stage).initialise(producers)
            self.empty(stage).initialise(consumers)

    def wait_until_empty(self) -> None:
        self.empty(self.stage).wait(self._lap.value ^ 1)  # the phase before the first counts as ended

    def wait_until_full(self, multiplying: bool = False) -> None:
        self.full(self.stage).wait(self._lap.value, multiplying)

    def advance(self) -> None:
        wraps = self.stage == self._stages - 1
        self._stage.value = emit.select(wraps, 0, self.stage + 1)
        self._lap.value ^= wraps.to("int32")


# Copies


def prefetch_tensor_map(thread: Thread, tensor_map: Value) -> None:
    thread.instruction("prefetch.tensormap [$0];", [], [tensor_map])


def load_box(
    thread: Thread,
    shared: Value,
    tensor_map: Value,
    corner: Sequence[Value | int],
    barrier: Mbarrier,
    tap: Sequence[Value] = (),
    blocks: int = 1,
) -> None:
    """Start copying the box at `corner`, innermost first, from one thread. What lies outside the tensor reads as zero.

    An im2col map takes a `tap`: a distance along the width and the height to add to each pixel. With several `blocks`,
    the box goes to the same place in all of the cluster, and counts at the barrier of each.
    """
    inputs = [shared, tensor_map, barrier.address, *(thread.value(place, "int32") for place in corner)]
    text = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{'.im2col' * bool(tap)}"
    text += f".mbarrier::complete_tx::bytes{'.multicast::cluster' * (blocks > 1)} "
    text += f"[$0], [$1, {_operands(3, len(corner))}], [$2]"
    if tap:
        text += f", {_operands(len(inputs), len(tap))}"
        inputs += [distance.to("int16") for distance in tap]
    if blocks > 1:
        text += f", ${len(inputs)}"
        inputs.append(thread.value((1 << blocks) - 1, "int16"))
    thread.instruction(text + ";", [], inputs)


def store_matrices(thread: Thread, address: Value, words: Sequence[Value]) -> None:
    """The reverse of `Thread.load_matrices`."""
    thread.instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1,$2,$3,$4};", [], [address, *words])


# wgmma. A warp holds 16 of the 64 rows, and sums[4j:4j + 4] are those of `Thread.multiply_tiles` for 8 columns.


def describe_matrix(address: Value, strip_bytes: int = 0) -> Value:
    """`strip_bytes` apart lie the strips of a transposed operand. Adding 1 to a descriptor moves it by 16 bytes."""
    start = ((address & 0x3FFFF) >> 4).to("uint32").to("int64")
    return start + (strip_bytes >> 4 << 16 | SWIZZLE_BYTES >> 4 << 32 | 1 << 62)


def start_products(
    thread: Thread,
    dtype: str,
    steps: Sequence[tuple[Value | Sequence[Value], Value]],
    transposed: tuple[bool, bool],
    sums: Sequence[Value],
    accumulates: Value | bool = True,
) -> list[Value]:
    """Start sums[64, n] += a[64, 16] @ b[16, n] for each step. Only `wait_for_products` may read the sums.

    `b` is a descriptor, and `a` one too, or the four registers that mma takes. The depth runs along an operand's lines
    unless it is `transposed`. Without `accumulates`, the first step overwrites the sums.
    """
    count, kind = len(sums), PTX_TYPES[dtype]
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {_operands(0, count)}"
    inputs, lines = [thread.value(accumulates, "bool").to("int32")], list[str]()
    for a, b in steps:
        at, registers = count + len(inputs), [a] if isinstance(a, Value) else a
        left, flags = (f"${at}", transposed) if isinstance(a, Value) else (_operands(at, 4), transposed[1:])
        options = ", ".join(["1" if lines else "p", "1", "1", *(f"{flag:d}" for flag in flags)])  # neither is negated
        lines.append(f"{product}, {left}, ${at + len(registers)}, {options};")
        inputs += [*registers, b]
    text = "\n".join(["{", ".reg .pred p;", f"setp.ne.b32 p, ${count}, 0;", "wgmma.fence.sync.aligned;", *lines, "}"])
    return thread.instruction(text, ["float32"] * count, [*inputs, *sums], "in place")


def commit_products(thread: Thread) -> None:
    """Close a group of the products that have been started."""
    thread.instruction("wgmma.commit_group.sync.aligned;")


def wait_for_products(thread: Thread, pending_groups: int, sums: Sequence[Value] = ()) -> list[Value]:
    """Until only the latest groups are left. The sums of the others pass through here, so that no read moves ahead."""
    text = f"wgmma.wait_group.sync.aligned {pending_groups};"
    return thread.instruction(text, [x.dtype for x in sums], sums, "in place" if sums else "memory")
