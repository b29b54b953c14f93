"""Mixed precision.

Casts are put in as the step is traced, by each op's class and by the very code that autocast uses. So gradients get
theirs from autograd, and the bits are those of eager mode under autocast. Then the fewest are kept: repeats merge as
common subexpressions, a fixed weight's cast is folded, and here a cast that only undoes a widening goes. On a
GPU, so does one that its readers can do for themselves, and the casts of a tensor's pieces become one.
"""

from contextlib import ExitStack

from minitensor.amp.autocast_mode import autocast
from minitensor.base import devices, dtypes
from minitensor.base.spec import make_spec
from minitensor.graph.ir import Node, Program, Uses, Value, uses_in
from minitensor.vm.copies import CLONE
from minitensor.vm.fusion import Read, can_give


def casting_to(dtype: dtypes.dtype | None) -> ExitStack:
    stack = ExitStack()
    for device_type in devices.TYPES if dtype else ():
        stack.enter_context(autocast(device_type, dtype))
    return stack


def drop_round_trips(program: Program) -> Program:
    uses, nodes = uses_in(program), []
    same: dict[Value, Value] = {}
    for node in program.nodes:
        widening = uses.made_whole(node.inputs[0]) if node.op is CLONE else None
        if widening and widening.op is CLONE:
            source, result = widening.inputs[0], node.result()
            is_exact = dtypes.widened(source.spec.dtype) is widening.specs[0].dtype
            is_alike = source._replace(memory=result.memory) == result and source.memory.nbytes == result.memory.nbytes
            if is_exact and is_alike and not any(x.memory in uses.overwriter for x in (source, result)):
                same[result.memory] = same.get(source.memory, source.memory)
                continue
        nodes.append(node)
    return program.with_nodes(nodes, same)


def _retyped(read: Read, start: Read) -> Read:
    """The same view of a tensor that lies alike, from `start` on and in its dtype."""
    spec, dtype = read.spec, start.spec.dtype
    offset = start.offset + read.offset // spec.dtype.itemsize * dtype.itemsize
    return start._replace(offset=offset, spec=make_spec(spec.shape, dtype, spec.device, spec.strides))


def _reads_of_cast(cast: Node, uses: Uses) -> list[tuple[Node, int]]:
    """The nodes that read a GPU's cast, and at which inputs, if they could read any other tensor that lies alike."""
    value = cast.outputs[0]
    if not cast.is_on_gpu or cast.op is not CLONE or not cast.inputs[0].spec.is_contiguous or value.tag:
        return []
    inputs = ((node, at, x) for node in uses.plain_readers(value) for at, x in enumerate(node.inputs))
    found = [(node, at) for node, at, x in inputs if type(x) is Read and x.memory is value]
    return found if all(node.inputs[at].spec.dtype is cast.specs[0].dtype for node, at in found) else []


def _redirected(reads: list[tuple[Node, int]], start: Read) -> dict[Read, Read]:
    return {node.inputs[at]: _retyped(node.inputs[at], start) for node, at in reads}


def _widens(node: Node, place: int) -> bool:
    return (node.op.inputs[1:] if node.op.is_variadic else node.op.inputs.split()[place]) in node.op.widens.split()


def drop_widening(program: Program) -> Program:
    """A kernel then reads half as much. It may take more elements at once, and so sum them in another order."""
    uses, dropped, views = uses_in(program), set[Node](), dict[Read, Read]()
    for cast in program.nodes:
        if not (reads := _reads_of_cast(cast, uses)) or not all(_widens(*each) for each in reads):
            continue
        source = cast.inputs[0]
        is_widening = source.spec.dtype is not cast.specs[0].dtype is dtypes.widened(source.spec.dtype)
        if is_widening and uses.last_until([source.memory]) > uses.last(cast.outputs[0]):
            dropped.add(cast)
            views |= _redirected(reads, source)
    return program.with_nodes(node.viewing(views) for node in program.nodes if node not in dropped)


def _casts_of_pieces(whole: Read, uses: Uses) -> list[Node]:
    """All that read it, if they cast as much as all of it to one dtype, and would stay aligned in a cast of it."""
    casts = uses.plain_readers(whole.memory)
    if len(casts) < 2 or not all(_reads_of_cast(cast, uses) and cast.attrs == casts[0].attrs for cast in casts):
        return []
    pieces, dtype = [cast.inputs[0] for cast in casts], whole.spec.dtype
    are_aligned = not any(x.offset // dtype.itemsize * casts[0].specs[0].dtype.itemsize % 16 for x in pieces)
    is_covered = sum(x.spec.numel for x in pieces) >= whole.spec.numel
    return casts if are_aligned and is_covered and all(x.spec.dtype is dtype for x in pieces) else []


def cast_before_cutting(program: Program) -> Program:
    """For a pointwise result that is read only by the casts of its pieces. Fusion then makes it in their dtype."""
    uses, nodes, dropped, views = uses_in(program), list[Node](), set[Node](), dict[Read, Read]()
    for node in program.nodes:
        if node in dropped:
            continue
        nodes.append(node.viewing(views))
        if can_give(node.op) and (casts := _casts_of_pieces(node.result(), uses)):
            nodes.append(node.beside(CLONE, [node.result()], casts[0].attrs))
            dropped.update(casts)
            for cast in casts:
                views |= _redirected(_reads_of_cast(cast, uses), _retyped(cast.inputs[0], nodes[-1].result()))
    return program.with_nodes(nodes)
