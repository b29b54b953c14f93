"""The backward pass: runs each node once all its consumers have, the latest first, with no recursion."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from minitensor.autograd import observing, tallies
from minitensor.base import dtypes, mode
from minitensor.base.forking import fork_safe
from minitensor.base.spec import Spec
from minitensor.core import history
from minitensor.core.apply import apply
from minitensor.core.batching import batched_like
from minitensor.core.node import AccumulateGrad, Edge, Node
from minitensor.core.op_node import OpNode
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.core.views import CopySlices, edge_of
from minitensor.ops.math.arithmetic import ADD, ADD_
from minitensor.ops.tensor.creation import FULL
from minitensor.ops.tensor.indexing import SLICE
from minitensor.ops.tensor.views import PERMUTE, VIEW
from minitensor.vm.copies import CLONE, CONTIGUOUS
from minitensor.vm.runtime import warn_of_idle_budget

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None

_MOST_VIEWS_SKIPPED = 4
_LEAST_IN_A_LOOP = 3  # slices, each of the last. Fewer are as quick with zeros of their own

_MANY = list, tuple, Iterable

_sequence_of = attrgetter("sequence")
_accumulating = fork_safe(threading.RLock())


# A gradient is private if nothing else can see its memory, so that it may be added to in place, or become a `grad`
# without a copy. A tally is private too: parts' gradients are being added into it, and no recorded op has saved it.
# So is a mosaic, which is zeros but for the gradients of slices that lie apart.
_SHARED, _PRIVATE, _TALLY, _MOSAIC = range(4)
_Gradient = tuple[Tensor, int]  # a plain tuple, as one is made for each edge


@functools.lru_cache(maxsize=1024)
def _broadcast_dims(given: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Those along which a shape was stretched to the given one. None if it cannot have been."""
    added = len(given) - len(shape)
    if added < 0 or any(size not in (1, found) for size, found in zip(shape, given[added:], strict=True)):
        return None
    return *range(added), *(dim for dim, size in enumerate(shape, added) if size != given[dim])


def _fit(gradient: Tensor, spec: Spec, source: Node) -> Tensor:
    """Undo the broadcasting and promotion that an input went through."""
    shape = gradient._spec.shape
    if gradient._spec.device is not spec.device:
        if shape and spec.ndim:
            raise RuntimeError(f"{source.name()} gave a gradient on {gradient.device} for an input on {spec.device}")
        gradient = gradient.to(spec.device)
    if shape != spec.shape:
        if (dims := _broadcast_dims(shape, spec.shape)) is None:
            raise RuntimeError(
                f"{source.name()} gave a gradient of shape {list(shape)} for an input of shape {list(spec.shape)}"
            )
        if gradient._spec.dtype.itemsize < spec.dtype.itemsize:
            gradient = gradient.to(spec.dtype)
        gradient = apply(VIEW, (gradient.sum(dims, True),), (spec.shape,))
    return gradient if gradient._spec.dtype is spec.dtype else gradient.to(spec.dtype)


def _narrows(node: Node) -> bool:
    """Whether it is a cast from float32, such as autocast makes of a weight, which can pass on a float32 sum."""
    source = node.input_specs[0] if type(node) is OpNode and node.op is CLONE else None
    return source is not None and source.dtype is dtypes.float32


def _as(dtype: dtypes.dtype, gradient: _Gradient) -> _Gradient:
    return gradient if gradient[0]._spec.dtype is dtype else (gradient[0].to(dtype), _PRIVATE)


def _sum(first: _Gradient, second: _Gradient) -> Tensor:
    """In the dtype of the first."""
    if not mode.current().grad_enabled:
        for (target, is_private), (other, _) in ((first, second), (second, first)):
            if is_private and target._spec.is_contiguous and target._spec.dtype is first[0]._spec.dtype:
                return apply(ADD_, (history.detach(target), other))
    return apply(ADD, (first[0], second[0]))


def _accumulate(tensor: Tensor, new: Tensor, is_private: int, seeds: Collection[Storage]) -> None:
    """Add to `tensor.grad`, which is row-major and shares its memory with nothing. The `seeds` stay as they are."""
    current = mode.current()
    recording = current.grad_enabled
    current.interceptor.on_accumulate(tensor)
    with _accumulating:
        if (grad := tensor._grad) is not None:
            if recording or edge_of(grad) or grad._storage in seeds:
                tensor.grad = grad + new
            else:
                apply(ADD_, (grad, new))
            return
        vm = new._storage.vm
        fills_storage = new._spec.is_contiguous and vm.tag is None and vm.nbytes == new._spec.extent
        takeable = is_private and fills_storage and not recording
        tensor._grad = grad = wrap(new._spec, new._storage) if takeable else apply(CONTIGUOUS, (new,))
        if recording:
            grad._storage.keep()


def _after_hooks(node: Node, index: int, gradient: _Gradient) -> _Gradient:
    for place, hook in list((node.hooks or {}).values()):
        if place == index:
            returned = hook(given := gradient[0])
            if returned is not None and require_tensor("hook", returned, "its result").like() is not given._spec.like():
                raise RuntimeError(f"a hook replaced a {given._spec} gradient with a {returned._spec} one")
            gradient = given if returned is None else returned, _SHARED
    return gradient


class _Pass:
    """One backward pass. With `wanted` edges, only the nodes that lead to one of them run."""

    def __init__(
        self, roots: Sequence[Edge], wanted: Collection[Edge] | None, retain_graph: bool, fills_grads: bool
    ) -> None:
        self._wanted, self._retain_graph, self._fills_grads = wanted, retain_graph, fills_grads
        interceptor = mode.current().interceptor
        self._on_visit, self._detector = interceptor.on_visit, interceptor.detector
        self._arrived: dict[Edge, _Gradient] = {}
        self._nestings: tallies.Nestings | None = None
        self._looked_up: set[Edge] = set()
        self._laid: dict[Edge, list[list[range]]] = {}  # the pieces of each mosaic
        self._seeds: set[Storage] = set()
        self.captured: dict[Edge, Tensor] = {}
        self._observer = observing.backward_observer if fills_grads else None
        self._waiting: dict[Node, int] = {}  # how many edges into each node have yet to be passed
        self._needs: dict[Node, tuple[bool, ...]] = {}  # if only some edges are wanted
        # No node that is older than all the wanted ones leads to any. But an observer is shown the whole graph.
        oldest = 0 if wanted is None or self._observer else min([node.sequence for node, _ in wanted])
        self._order = self._survey(roots, oldest)
        if wanted is not None:
            self._keep_to(wanted)

    def _survey(self, roots: Sequence[Edge], oldest: int) -> list[Node]:
        """Count each node's consumers, and list the nodes from the earliest. A leaf goes with its last consumer."""
        waiting, order = self._waiting, []
        for node, _ in roots:
            if node not in waiting and node.sequence >= oldest:
                order.append(node)
            waiting[node] = 0
        for node in order:  # which grows
            for edge in node.edges:
                if edge is None:
                    continue
                if (source := edge[0]) in waiting:
                    waiting[source] += 1
                else:
                    waiting[source] = 1
                    if source.edges and source.sequence >= oldest:
                        order.append(source)
        order.sort(key=_sequence_of)
        return order

    def _keep_to(self, wanted: Collection[Edge]) -> None:
        useful = {node for node, _ in wanted}
        for node in self._order:
            needs = []
            for edge in node.edges:
                needs.append(edge is not None and edge[0] in useful)
            if True in needs:
                useful.add(node)
            self._needs[node] = tuple(needs)

    def seed(self, root: Edge, gradient: Tensor) -> None:
        self._seeds.add(gradient._storage)
        self._deliver(root, (gradient, _SHARED))

    def _deliver(self, edge: Edge, gradient: _Gradient) -> None:
        if (total := self._arrived.get(edge)) is not None:
            if self._waiting[edge[0]] > 1 or _narrows(edge[0]):  # a sum in half precision is rounded once, if at all
                total = _as(dtypes.widened(total[0]._spec.dtype), total)
            gradient = _sum(total, gradient), _PRIVATE
        self._arrived[edge] = gradient

    def run(self) -> None:
        if self._observer is None:
            self._walk(None)
        else:
            with self._observer(self._waiting) as passed:
                self._walk(passed)

    def _walk(self, passed: observing.Passed | None) -> None:
        waiting = self._waiting
        # A leaf that is a root, and that something consumes, is visited when that is.
        for node in [node for node in reversed(self._order) if node.edges or not waiting[node]]:
            self._visit(node)
            if passed is not None:
                passed(node)
            for edge in node.edges:
                if edge is not None:
                    waiting[source] = left = waiting[source := edge[0]] - 1
                    if not left and not source.edges:  # a leaf, whose gradient is finished as early as it can be
                        self._visit(source)
                        if passed is not None:
                            passed(source)

    def _visit(self, node: Node) -> None:
        grads: list[Tensor | None] = []
        holders = []  # a storage for each time that something can see it
        arrived, last = self._arrived, None
        unfinished = self._unfinished(node) if (node.hooks or node.keepers) and node.edges else ()
        for spec in node.specs:
            if (gradient := arrived.pop((node, len(grads)), None)) is None:
                grads.append(None)
                continue
            is_watched = node.hooks or node.keepers or self._wanted or self._detector
            if is_watched or gradient[0]._spec.dtype is not spec.dtype:  # type: ignore[union-attr]
                gradient = self._finished(node, len(grads), gradient, len(grads) not in unfinished)
            last, is_private = gradient
            grads.append(last)
            if not is_private:
                holders.append(last._storage)
        if last is None or not node.edges:
            return
        if True not in (needs := node.needs if self._wanted is None else self._needs[node]):
            return
        self._on_visit(node)
        results: Sequence[Tensor | None]
        if type(node) is CopySlices:
            is_private = not holders and not mode.current().grad_enabled
            results = node.split(history.detach(last) if is_private else last, is_private)
        elif type(node) is OpNode and node.op in tallies.PARTS and self._tally_part(node, last):
            results = ()
        else:
            if type(node) is not OpNode and not self._retain_graph:
                node.on_last_pass()
            try:
                results = node.backward(grads, needs)
            except Exception as error:
                if hasattr(node, "site"):
                    error.add_note(f"detect_anomaly: this was in {node.name()}, whose forward ran here{node.site}")
                raise
        if not self._retain_graph:
            node.release()

        fitted = []
        for place, result in enumerate(results):
            if result is not None and needs[place]:
                edge: Any = node.edges[place]
                if result._spec is not (spec := edge[0].specs[edge[1]]):
                    result = _fit(result, spec, node)
                if self._detector is not None:
                    self._detector.on_result(node, place, result)
                fitted.append((edge, result))
                holders.append(result._storage)
        for edge, result in fitted:
            gradient = result, node.returns_fresh_gradients and holders.count(result._storage) == 1
            if arrived.setdefault(edge, gradient) is not gradient:
                self._deliver(edge, gradient)

    def _unfinished(self, node: Node) -> Collection[int]:
        if self._wanted is not None and True not in self._needs.get(node, ()):  # so its backward will not run
            return ()
        return node.unfinished(sum(1 << index for index in range(len(node.specs)) if (node, index) in self._arrived))

    def _finished(self, node: Node, index: int, gradient: _Gradient, is_whole: bool) -> _Gradient:
        """An output's gradient in its own dtype, and if it is whole, after everything that watches it."""
        spec: Any = node.specs[index]
        if gradient[0]._spec.dtype is not spec.dtype and not self._passes_on_unseen(node, index):
            gradient = _as(spec.dtype, gradient)
        if node.hooks and is_whole:
            gradient = _after_hooks(node, index, gradient)
        if self._detector is not None:
            self._detector.on_arrival(node, gradient[0])
        if not (node.keepers if self._wanted is None else (node, index) in self._wanted):
            return gradient
        tensor, is_private = gradient
        if not self._fills_grads:
            self.captured[node, index] = tensor
        elif is_whole and node.keepers and index in node.keepers and (keeper := node.keepers[index]()) is not None:
            _accumulate(keeper, tensor, is_private and not node.edges, self._seeds)
            if type(node) is AccumulateGrad and node.post_hooks:
                for hook in list(node.post_hooks.values()):
                    hook(keeper)
        return tensor, _SHARED

    def _tally_part(self, node: OpNode, gradient: Tensor) -> bool:
        """Add the gradient of a slice or a lookup to that of the whole, if that spares it many zeros of its own."""
        if not tallies.takes_a_part(node):
            return False
        views: list[Any] = [node]
        is_small = tallies.is_small(gradient._spec, views[0].input_specs[0])
        if not is_small and node.op is not SLICE:
            return False
        source, index = views[0].edges[0]
        may_join = is_small or self._is_cheap_to_join(node, gradient._spec)
        while not (nesting := self._deep_nesting(source)) and not (may_join and (source, index) in self._arrived):
            if not is_small:
                return self._lay_piece(node, gradient)
            if len(views) > _MOST_VIEWS_SKIPPED or not self._is_unseen_view(source):
                return False
            views.append(source)
            source, index = source.edges[0]
        whole = views[-1].input_specs[0]
        is_row_major = whole.is_contiguous and (not nesting or nesting.spec.is_contiguous)
        if whole is not source.specs[index] or (len(views) > 1 and not is_row_major):
            return False
        if nesting:
            region = nesting.within(self._tally(nesting.outermost, 0, gradient))
        elif node.op is SLICE or self._keeps_bits(views, (source, index)):
            region = self._tally(source, index, gradient)
        else:
            return False
        for view in reversed(views[1:]):
            region = apply(view.op, (region,), view.attrs)
        tallies.add_part(region, node, gradient)
        return True

    def _is_cheap_to_join(self, node: Any, part: Spec) -> bool:
        """For a large slice."""
        if (total := self._arrived.get(node.edges[0])) is None or mode.current().grad_enabled:
            return False
        whole = total[0]._spec
        return part.numel < whole.numel and tallies.takes_large_slices(whole)

    def _lay_piece(self, node: Any, gradient: Tensor) -> bool:
        """Copy a large slice's gradient into a mosaic, where it meets no other and so needs no wider sum."""
        edge, whole, current = node.edges[0], node.input_specs[0], mode.current()
        if self._detector or current.grad_enabled or current.batch or current.interceptor.joins_slices:
            return False
        is_part = gradient._spec.numel != whole.numel
        if tallies.takes_large_slices(whole) or not is_part or whole is not edge[0].specs[edge[1]]:
            return False
        if edge not in self._arrived:
            self._arrived[edge], self._laid[edge] = (gradient.new_zeros(whole.shape), _MOSAIC), []
        (total, state), places = self._arrived[edge], tallies.places_of(node)
        if state != _MOSAIC or not all(tallies.are_apart(places, earlier) for earlier in self._laid[edge]):
            return False
        self._laid[edge].append(places)
        apply(SLICE, (total,), node.attrs).copy_(gradient)
        return True

    def _keeps_bits(self, views: Sequence[Any], whole: Edge) -> bool:
        """Whether a lookup, which is the first of `views`, can be tallied with the bits that its own zeros would give.

        Nothing may run between it and its views. And another's zeros must have gone before, to turn each -0.0 to 0.0.
        """
        lookup, outermost = views[0], views[-1]
        is_direct = lookup.sequence - outermost.sequence == len(views) - 1
        if not is_direct or tallies.is_small(lookup.input_specs[0], outermost.input_specs[0]):
            return False
        is_first = whole not in self._looked_up
        self._looked_up.add(whole)
        return not is_first

    def _deep_nesting(self, node: Node) -> tallies.Nesting | None:
        if not tallies.is_slice(node):
            return None
        self._nestings = self._nestings or tallies.Nestings()
        nesting = self._nestings.of(node, self._is_watched)
        return nesting if nesting.depth >= _LEAST_IN_A_LOOP else None

    def _tally(self, node: Node, index: int, like: Tensor) -> Tensor:
        """An output's gradient so far: row-major, at least float32, and free to be added to in place."""
        spec = node.specs[index]
        assert spec
        if (total := self._arrived.get((node, index))) is None:
            tally = like.new_zeros(spec.shape, dtype=dtypes.widened(spec.dtype))
        elif total[1] == _TALLY:
            return total[0]
        else:
            tensor, is_private = _as(dtypes.widened(spec.dtype), total)
            is_reusable = is_private and tensor._spec.is_contiguous and not mode.current().grad_enabled
            tally = history.detach(tensor) if is_reusable else apply(CONTIGUOUS, (tensor,))
        self._arrived[node, index] = tally, _TALLY
        return tally

    def _is_unseen_view(self, node: Node) -> bool:
        return type(node) is OpNode and node.op in (SLICE, VIEW, PERMUTE) and not self._is_watched(node, 0)

    def _is_watched(self, node: Node, index: int) -> bool:
        return bool(node.hooks or node.keepers or (node, index) in (self._wanted or ()))

    def _passes_on_unseen(self, node: Node, index: int) -> bool:
        return _narrows(node) and not self._is_watched(node, index)


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if not isinstance(tensors, Tensor) and isinstance(tensors, _MANY) else [tensors]


def _edges(op: str, kind: str, tensors: Sequence[Tensor]) -> list[Edge]:
    if not tensors:
        raise ValueError(f"{op}: expected at least one {kind}")
    edges = []
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            require_tensor(op, tensor, f"{kind} {place}")
        if (edge := edge_of(tensor)) is None:
            raise RuntimeError(f"{op}: {kind} {place} does not require grad and does not have a grad_fn")
        edges.append(edge)
    return edges


def _seed(op: str, place: int, output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        if output._spec.numel != 1:
            raise RuntimeError(
                f"{op}: output {place} has shape {list(output.shape)}; only a scalar's gradient can be left out"
            )
        if output._spec.dtype.is_complex:
            raise RuntimeError(f"{op}: output {place} is complex; only a real scalar's gradient can be left out")
        return batched_like(output, apply(FULL, (1,), (output._spec.like(),)))
    if require_tensor(op, given, "a gradient") is output._spec:
        return given
    if given.shape != output.shape:
        raise RuntimeError(
            f"{op}: output {place} has shape {list(output.shape)}, but its gradient has {list(given.shape)}"
        )
    if given.device is not output.device and (given.ndim or not given.is_cpu):
        raise RuntimeError(f"{op}: output {place} is on {output.device}, but its gradient is on {given.device}")
    return given.to(output.device, output.dtype)


def _run(
    op: str,
    outputs: Tensors,
    gradients: Gradients,
    wanted: list[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> dict[Edge, Tensor]:
    warn_of_idle_budget()
    tensors = _listed(outputs)
    roots = _edges(op, "output", tensors)
    seeds = [None] * len(roots) if gradients is None else _listed(gradients)
    if len(seeds) != len(roots):
        raise RuntimeError(f"{op}: got {len(roots)} outputs but {len(seeds)} gradients")
    retain = create_graph if retain_graph is None else retain_graph
    work = _Pass(roots, wanted and set(wanted), retain, fills_grads=op == "backward")

    def run() -> None:
        for place, root in enumerate(roots):
            work.seed(root, _seed(op, place, tensors[place], seeds[place]))
        work.run()

    mode.call_using(run, grad_enabled=bool(create_graph), autocast=None, inside="backward")
    return work.captured


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `grad` of every leaf behind them, or of `inputs` alone.

    `create_graph` records the pass, so that it can be differentiated. `retain_graph` keeps the saved tensors.
    """
    if mode.current().batch:
        raise RuntimeError("vmap: backward() cannot be called inside it; use func.grad, or call it on vmap's result")
    wanted = None
    if inputs is not None:
        listed = _listed(inputs)
        wanted = _edges("backward", "input", listed)
        for tensor in listed:
            history.retain_grad(tensor)
    _edges("backward", "output", outputs := _listed(tensors))
    mode.current().interceptor.backward(
        lambda losses: _run("backward", losses, grad_tensors, wanted, retain_graph, create_graph),
        outputs,
        grad_tensors is not None,
    )


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    only_inputs: bool = True,
    allow_unused: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` for `inputs`, leaving every `grad` alone.

    An input that the outputs do not depend on is an error, None with `allow_unused`, or zeros with `materialize_grads`.
    """
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported; call backward to fill every grad")
    tensors = _listed(inputs)
    edges = _edges("grad", "input", tensors)
    captured = _run("grad", outputs, grad_outputs, edges, retain_graph, create_graph)
    for place, edge in enumerate(edges):
        if edge not in captured and materialize_grads:
            captured[edge] = tensors[place].new_zeros(tensors[place].shape, requires_grad=create_graph)
        elif edge not in captured and not allow_unused:
            raise RuntimeError(
                f"grad: input {place} was not used in the graph; pass allow_unused=True if that is intended"
            )
    return tuple(map(captured.get, edges))
