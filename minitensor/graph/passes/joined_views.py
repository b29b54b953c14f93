"""Writes the gradients of a tensor's separate views straight into one buffer.

Backward lays each into zeros of its own and adds them all up, or adds the later ones into the first's zeros. Here the
ops that make the pieces write them in place, and in the order that a copy of the sum would have given them. A piece's
-0.0 is then not turned into 0.0.
"""

from collections.abc import Container
from typing import NamedTuple

from minitensor.base.dtypes import widened
from minitensor.base.spec import Spec
from minitensor.graph.bundling import bundled, can_bundle
from minitensor.graph.ir import Node, Program, Uses, Value, identity_of, uses_in
from minitensor.graph.passes.strides import takes_any_strides
from minitensor.graph.regions import Region, moved, region_of
from minitensor.ops.math.arithmetic import ADD
from minitensor.ops.tensor.creation import FULL
from minitensor.vm.copies import CLONE, CONTIGUOUS, COPY_
from minitensor.vm.fusion import Read

_MOST_PIECES = 64


class _Piece(NamedTuple):
    copy: Node
    region: Region


class _Assembly(NamedTuple):
    """Pieces that lie apart, and zeros in the rest."""

    zeros: Node
    pieces: list[_Piece]
    nodes: list[Node]  # all that make it, in order


def _one_piece(node: Node, place: int, uses: Uses) -> _Assembly | None:
    target, source = node.inputs
    if not (zeros := uses.node_of(target.memory)) or uses.readers[target.memory] != [place] or type(source) is not Read:
        return None
    if zeros.op is not FULL or identity_of(zeros.inputs[0]) != identity_of(0) or source.spec.shape != target.spec.shape:
        return None
    region = region_of(target, zeros.specs[0])
    return region and _Assembly(zeros, [_Piece(node, region)], [zeros, node])


def _holds_exactly(spec: Spec, assembly: _Assembly) -> bool:
    """Backward adds half-precision gradients in float32, which does nothing to pieces that lie apart."""
    own = assembly.zeros.specs[0]
    return spec in (own, own.like(dtype=widened(own.dtype)))


def _cast_of(node: Node, place: int, uses: Uses, found: dict[Value, _Assembly]) -> _Assembly | None:
    source = node.inputs[0]
    if not (whole := found.get(source.memory)) or uses.readers[source.memory] != [place]:
        return None
    is_exact = _holds_exactly(source.spec, whole) and _holds_exactly(node.specs[0], whole)
    is_in_time = uses.last_until(piece.copy.inputs[1].memory for piece in whole.pieces) > place + 1
    return whole._replace(nodes=[*whole.nodes, node]) if is_exact and is_in_time else None


def _sum_of(node: Node, place: int, uses: Uses, found: dict[Value, _Assembly]) -> _Assembly | None:
    if len(node.sources) < 2 or not all(x.memory in found and uses.readers[x.memory] == [place] for x in node.reads):
        return None
    ours, theirs = (found[value] for value in node.sources)
    pieces, specs = ours.pieces + theirs.pieces, (*node.specs, *(x.spec for x in node.reads))
    if ours.zeros.specs != theirs.zeros.specs or not all(_holds_exactly(spec, ours) for spec in specs):
        return None
    if len(pieces) > _MOST_PIECES:
        return None
    if not all(x.region.is_apart_from(y.region) for x in ours.pieces for y in theirs.pieces):
        return None
    if uses.last_until(piece.copy.inputs[1].memory for piece in pieces) <= place + 1:
        return None
    return _Assembly(ours.zeros, pieces, [*ours.nodes, *theirs.nodes, node])


def _with_piece(node: Node, place: int, uses: Uses, found: dict[Value, _Assembly]) -> _Assembly | None:
    """After an addition in place, to a part that is still zeros."""
    target, source = node.inputs
    if not (whole := found.get(target.memory)) or uses.readers[target.memory] != [place] or type(source) is not Read:
        return None
    own = whole.zeros.specs[0]
    if source.memory is target.memory or source.spec.like() is not target.spec.like(dtype=own.dtype):
        return None
    region = region_of(target, own) if len(whole.pieces) < _MOST_PIECES else None
    if not region or not all(region.is_apart_from(piece.region) for piece in whole.pieces):
        return None
    pieces = [*whole.pieces, _Piece(node, region)]
    is_in_time = uses.last_until(piece.copy.inputs[1].memory for piece in pieces) > place + 1
    return _Assembly(whole.zeros, pieces, [*whole.nodes, node]) if is_in_time else None


def _last_and_views(assembly: _Assembly, place: int, uses: Uses) -> tuple[Node, Read, list[Read]]:
    """The sum's node, or the next if the sum is only there for it to reorder; its result; and its pieces."""
    total, targets = uses.nodes[place], [piece.copy.inputs[0] for piece in assembly.pieces]
    result = total.outputs[0].read(assembly.zeros.specs[0])
    is_for_next = uses.readers[result.memory] == [place + 1] and place + 1 < len(uses.nodes)
    if is_for_next and (copy := uses.nodes[place + 1]).op is CONTIGUOUS:
        whole = copy.inputs[0].spec
        views = [view for target in targets if (view := moved(target, whole, copy.result()))]
        if whole.numel == result.spec.numel and len(views) == len(targets):
            return copy, copy.result(), views
    return total, result, [target._replace(memory=result.memory) for target in targets]


def _can_write_pieces(maker: Node, pieces: list[Read], last: Node, uses: Uses) -> bool:
    """Whether it could run in the place of `last`, and all that is read of its results is some of the pieces."""
    if maker.targets or maker.op.fault or not (can_bundle(maker) and takes_any_strides(maker)):
        return False
    read = [x for x in maker.results if uses.readers[x.memory]]
    are_pieces = all(x in pieces and x.spec.dtype is last.specs[0].dtype for x in read)
    is_private = all(len(uses.readers[x.memory]) == 1 for x in read)
    return are_pieces and is_private and uses.last_until(maker.sources) > uses.maker[last.outputs[0]]


def _joined(assembly: _Assembly, place: int, uses: Uses, totals: Container[Value]) -> dict[Node, Node | None]:
    """What is to stand for each node that the assembly has no more need of. `totals` are joined for themselves."""
    last, result, views = _last_and_views(assembly, place, uses)
    sources = [piece.copy.inputs[1] for piece in assembly.pieces]
    writers, homes = dict[Node, None](), dict[Value, Read]()
    if sum(view.spec.numel for view in views) < result.spec.numel:
        writers[zeros := last.beside(FULL, (0,), (result.spec,))] = None
        homes[zeros.outputs[0]] = result
    for source, view in zip(sources, views, strict=True):
        writer = uses.node_of(source.memory)
        if not writer or source.memory in totals or not _can_write_pieces(writer, sources, last, uses):
            source = (writer := last.beside(CLONE, (source,), (view.spec.dtype,))).result()
        writers[writer], homes[source.memory] = None, view
    return dict.fromkeys([*assembly.nodes, *writers]) | {last: bundled(list(writers), [result], homes)}


def join_views(program: Program) -> Program:
    uses, found = uses_in(program), dict[Value, _Assembly]()
    for place, node in enumerate(program.nodes):
        if node.op is COPY_ and (piece := _one_piece(node, place, uses)):
            found[node.outputs[0]] = piece
        elif node.op in (ADD, CLONE) and (whole := (_sum_of if node.op is ADD else _cast_of)(node, place, uses, found)):
            for value in node.sources:
                del found[value]
            found[node.outputs[0]] = whole
        elif node.op.name == "add_" and (whole := _with_piece(node, place, uses, found)):
            del found[node.inputs[0].memory]
            found[node.outputs[0]] = whole
    replaced: dict[Node, Node | None] = {}
    for value, assembly in found.items():
        if len(assembly.pieces) > 1 and assembly.nodes[-1].specs[0].dtype is assembly.zeros.specs[0].dtype:
            replaced |= _joined(assembly, uses.maker[value], uses, found)
    return program.replacing(replaced)
