"""The backward pass: runs each node once all its consumers have, the latest first, with no recursion."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.autograd import observing, tallies
from minitensor.base import dtypes, mode
from minitensor.base.forking import fork_safe
from minitensor.base.spec import Spec
from minitensor.core import history
from minitensor.core.apply import apply
from minitensor.core.node import AccumulateGrad, Edge, Node
from minitensor.core.op_node import OpNode
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, require_tensor, wrap
from minitensor.core.views import CopySlices, edge_of
from minitensor.ops.tensor.indexing import SLICE
from minitensor.ops.tensor.views import PERMUTE, VIEW
from minitensor.vm.copies import CLONE, CONTIGUOUS
from minitensor.vm.runtime import warn_of_idle_budget

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None

_SMALL_PART = 16  # the whole is at least this many times as large
_MOST_VIEWS_SKIPPED = 4
_LEAST_IN_A_LOOP = 3  # slices, each of the last. Fewer are as quick with zeros of their own

_accumulating = fork_safe(threading.RLock())


@dataclass(slots=True)
class _Gradient:
    tensor: Tensor
    # Nothing else can see its memory, so it may be added to in place, or become a `grad` without a copy.
    is_private: bool
    is_tally: bool = False  # parts' gradients are being added into it, and no recorded op has saved it


def _fit(gradient: Tensor, spec: Spec, source: Node) -> Tensor:
    """Undo the broadcasting and promotion that an input went through."""
    shape = gradient._spec.shape
    if gradient._spec.device is not spec.device:
        if shape and spec.ndim:
            raise RuntimeError(f"{source.name()} gave a gradient on {gradient.device} for an input on {spec.device}")
        gradient = gradient.to(spec.device)
    if shape != spec.shape:
        added = len(shape) - spec.ndim
        if added < 0 or any(size not in (1, given) for size, given in zip(spec.shape, shape[added:], strict=True)):
            raise RuntimeError(
                f"{source.name()} gave a gradient of shape {list(shape)} for an input of shape {list(spec.shape)}"
            )
        stretched = [dim for dim, size in enumerate(spec.shape, added) if size != shape[dim]]
        if gradient._spec.dtype.itemsize < spec.dtype.itemsize:
            gradient = gradient.to(spec.dtype)
        gradient = gradient.sum([*range(added), *stretched], keepdim=True).view(spec.shape)
    return gradient if gradient._spec.dtype is spec.dtype else gradient.to(spec.dtype)


def _narrows(node: Node) -> bool:
    """Whether it is a cast from float32, such as autocast makes of a weight, which can pass on a float32 sum."""
    source = node.input_specs[0] if type(node) is OpNode and node.op is CLONE else None
    return source is not None and source.dtype is dtypes.float32


def _is_small(part: Spec, whole: Spec) -> bool:
    return part.numel * _SMALL_PART <= whole.numel


def _as(dtype: dtypes.dtype, gradient: _Gradient) -> _Gradient:
    return gradient if gradient.tensor._spec.dtype is dtype else _Gradient(gradient.tensor.to(dtype), True)


def _sum(first: _Gradient, second: _Gradient) -> _Gradient:
    """In the dtype of the first."""
    if not mode.current().grad_enabled:
        for target, other in ((first, second), (second, first)):
            spec = target.tensor._spec
            if target.is_private and spec.is_contiguous and spec.dtype is first.tensor._spec.dtype:
                return _Gradient(history.detach(target.tensor).add_(other.tensor), True)
    return _Gradient(first.tensor + second.tensor, True)


def _accumulate(tensor: Tensor, gradient: _Gradient, seeds: Collection[Storage]) -> None:
    """Add to `tensor.grad`, which is row-major and shares its memory with nothing. The `seeds` stay as they are."""
    new, recording = gradient.tensor, mode.current().grad_enabled
    mode.current().interceptor.on_accumulate(tensor)
    with _accumulating:
        if tensor._grad is not None:
            if recording or tensor._grad.requires_grad or tensor._grad._storage in seeds:
                tensor.grad = tensor._grad + new
            else:
                tensor._grad.add_(new)
            return
        vm = new._storage.vm
        fills_storage = new._spec.is_contiguous and vm.tag is None and vm.nbytes == new._spec.extent
        takeable = gradient.is_private and fills_storage and not recording
        tensor._grad = grad = wrap(new._spec, new._storage) if takeable else apply(CONTIGUOUS, (new,))
        if recording:
            grad._storage.keep()


def _after_hooks(node: Node, index: int, gradient: _Gradient) -> _Gradient:
    for place, hook in list((node.hooks or {}).values()):
        if place == index:
            given = gradient.tensor
            returned = hook(given)
            if returned is not None and require_tensor("hook", returned, "its result").like() is not given._spec.like():
                raise RuntimeError(f"a hook replaced a {given._spec} gradient with a {returned._spec} one")
            gradient = _Gradient(given if returned is None else returned, False)
    return gradient


class _Pass:
    """One backward pass. With `wanted` edges, only the nodes that lead to one of them run."""

    def __init__(
        self, roots: Sequence[Edge], wanted: Collection[Edge] | None, retain_graph: bool, fills_grads: bool
    ) -> None:
        self._wanted, self._retain_graph, self._fills_grads = wanted, retain_graph, fills_grads
        self._on_visit, self._detector = mode.current().interceptor.on_visit, mode.current().interceptor.detector
        self._arrived: dict[Node, dict[int, _Gradient]] = {}
        self._nestings = tallies.Nestings()
        self._looked_up: set[Edge] = set()
        self._roots = {node for node, _ in roots}
        self._seeds: set[Storage] = set()
        self.captured: dict[Edge, Tensor] = {}
        self._observer = observing.backward_observer if fills_grads else None
        # No node that is older than all the wanted ones leads to any. But an observer is shown the whole graph.
        self._oldest = 0 if wanted is None or self._observer else min(node.sequence for node, _ in wanted)
        self._waiting = self._count_consumers()
        self._useful = None if wanted is None else self._leading_to(wanted)

    def _count_consumers(self) -> dict[Node, int]:
        counts, unvisited = dict.fromkeys(self._roots, 0), list(self._roots)
        while unvisited:
            node = unvisited.pop()
            for edge in node.edges if node.sequence >= self._oldest else ():
                if edge is not None:
                    if edge[0] not in counts:
                        counts[edge[0]] = 0
                        unvisited.append(edge[0])
                    counts[edge[0]] += 1
        return counts

    def _leading_to(self, wanted: Collection[Edge]) -> set[Node]:
        useful = {node for node, _ in wanted}
        for node in sorted(self._waiting, key=lambda node: node.sequence):
            if node.sequence > self._oldest and any(edge and edge[0] in useful for edge in node.edges):
                useful.add(node)
        return useful

    def seed(self, root: Edge, gradient: Tensor) -> None:
        self._seeds.add(gradient._storage)
        self._deliver(root, _Gradient(gradient, False))

    def _deliver(self, edge: Edge, gradient: _Gradient) -> None:
        node, index = edge
        if (slots := self._arrived.get(node)) is None:
            self._arrived[node] = {index: gradient}
        elif (total := slots.get(index)) is None:
            slots[index] = gradient
        else:
            if self._waiting[node] > 1 or _narrows(node):  # a sum in half precision is rounded once, if at all
                total = _as(dtypes.widened(total.tensor._spec.dtype), total)
            slots[index] = _sum(total, gradient)

    def run(self) -> None:
        if self._observer is None:
            self._walk(None)
        else:
            with self._observer(self._waiting) as passed:
                self._walk(passed)

    def _walk(self, passed: observing.Passed | None) -> None:
        waiting, arrived = self._waiting, self._arrived
        ready = sorted((-node.sequence, node) for node in self._roots if not waiting[node])
        while ready:
            node = heapq.heappop(ready)[1]
            if node.sequence < self._oldest:
                continue
            if node in arrived:
                self._visit(node, arrived.pop(node))
            if passed is not None:
                passed(node)
            for edge in node.edges:
                if edge is not None:
                    source = edge[0]
                    waiting[source] -= 1
                    if waiting[source]:
                        continue
                    if source.edges:
                        heapq.heappush(ready, (-source.sequence, source))
                        continue
                    if source in arrived:  # a leaf, whose gradient is finished as early as it can be
                        self._visit(source, arrived.pop(source))
                    if passed is not None:
                        passed(source)

    def _visit(self, node: Node, slots: dict[int, _Gradient]) -> None:
        grads: list[Tensor | None] = [None] * len(node.specs)
        holders = []  # a storage for each time that something can see it
        for index, gradient in slots.items():
            spec: Any = node.specs[index]
            if gradient.tensor._spec.dtype is not spec.dtype and not self._passes_on_unseen(node, index):
                gradient = _as(spec.dtype, gradient)
            if node.hooks:
                gradient = _after_hooks(node, index, gradient)
            if self._detector is not None:
                self._detector.on_arrival(node, gradient.tensor)
            if node.keepers or self._wanted is not None:
                gradient = self._hand_over(node, index, gradient)
            grads[index] = gradient.tensor
            if not gradient.is_private:
                holders.append(gradient.tensor._storage)
        if not node.edges:
            return
        useful = self._useful
        needs = [edge is not None and (useful is None or edge[0] in useful) for edge in node.edges]
        if True not in needs:
            return
        self._on_visit(node)
        if type(node) is CopySlices:
            is_private = not holders and not mode.current().grad_enabled
            whole = history.detach(gradient.tensor) if is_private else gradient.tensor
            results: Sequence[Tensor | None] = node.split(whole, is_private)
        elif type(node) is OpNode and tallies.takes_a_part(node) and self._tally_part(node, gradient.tensor):
            results = ()
        else:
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
                spec = edge[0].specs[edge[1]]
                result = result if result._spec is spec else _fit(result, spec, node)
                if self._detector is not None:
                    self._detector.on_result(node, place, result)
                fitted.append((edge, result))
                holders.append(result._storage)
        for edge, result in fitted:
            self._deliver(edge, _Gradient(result, node.returns_fresh_gradients and holders.count(result._storage) == 1))

    def _tally_part(self, node: OpNode, gradient: Tensor) -> bool:
        """Add the gradient of a slice or a lookup to that of the whole, if that spares it many zeros of its own."""
        views: list[Any] = [node]
        is_small = _is_small(gradient._spec, views[0].input_specs[0])
        if not is_small and node.op is not SLICE:
            return False
        source, index = views[0].edges[0]
        while not (nesting := self._deep_nesting(source)) and not (is_small and index in self._arrived.get(source, ())):
            if not is_small or len(views) > _MOST_VIEWS_SKIPPED or not self._is_unseen_view(source):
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

    def _keeps_bits(self, views: Sequence[Any], whole: Edge) -> bool:
        """Whether a lookup, which is the first of `views`, can be tallied with the bits that its own zeros would give.

        Nothing may run between it and its views. And another's zeros must have gone before, to turn each -0.0 to 0.0.
        """
        lookup, outermost = views[0], views[-1]
        is_direct = lookup.sequence - outermost.sequence == len(views) - 1
        if not is_direct or _is_small(lookup.input_specs[0], outermost.input_specs[0]):
            return False
        is_first = whole not in self._looked_up
        self._looked_up.add(whole)
        return not is_first

    def _deep_nesting(self, node: Node) -> tallies.Nesting | None:
        nesting = self._nestings.of(node, self._is_watched) if tallies.is_slice(node) else None
        return nesting if nesting and nesting.depth >= _LEAST_IN_A_LOOP else None

    def _tally(self, node: Node, index: int, like: Tensor) -> Tensor:
        """An output's gradient so far: row-major, at least float32, and free to be added to in place."""
        slots, spec = self._arrived.setdefault(node, {}), node.specs[index]
        assert spec
        if (total := slots.get(index)) is None:
            tally = like.new_zeros(spec.shape, dtype=dtypes.widened(spec.dtype))
        elif total.is_tally:
            return total.tensor
        else:
            total = _as(dtypes.widened(spec.dtype), total)
            is_reusable = total.is_private and total.tensor._spec.is_contiguous and not mode.current().grad_enabled
            tally = history.detach(total.tensor) if is_reusable else apply(CONTIGUOUS, (total.tensor,))
        slots[index] = _Gradient(tally, True, is_tally=True)
        return tally

    def _is_unseen_view(self, node: Node) -> bool:
        return type(node) is OpNode and node.op in (SLICE, VIEW, PERMUTE) and not self._is_watched(node, 0)

    def _is_watched(self, node: Node, index: int) -> bool:
        return bool(node.hooks or node.keepers or (node, index) in (self._wanted or ()))

    def _passes_on_unseen(self, node: Node, index: int) -> bool:
        return _narrows(node) and not self._is_watched(node, index)

    def _hand_over(self, node: Node, index: int, gradient: _Gradient) -> _Gradient:
        """Give a finished gradient to whoever asked for it."""
        if self._wanted is not None and (node, index) not in self._wanted:
            return gradient
        if not self._fills_grads:
            self.captured[node, index] = gradient.tensor
        elif node.keepers and index in node.keepers and (tensor := node.keepers[index]()) is not None:
            _accumulate(tensor, _Gradient(gradient.tensor, False) if node.edges else gradient, self._seeds)
            for hook in list(node.post_hooks.values()) if type(node) is AccumulateGrad else ():
                hook(tensor)
        return _Gradient(gradient.tensor, False)


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, Tensor) else [tensors]


def _edges(op: str, kind: str, tensors: Sequence[Tensor]) -> list[Edge]:
    if not tensors:
        raise ValueError(f"{op}: expected at least one {kind}")
    edges = []
    for place, tensor in enumerate(tensors):
        require_tensor(op, tensor, f"{kind} {place}")
        if (edge := edge_of(tensor)) is None:
            raise RuntimeError(f"{op}: {kind} {place} does not require grad and does not have a grad_fn")
        edges.append(edge)
    return edges


def _seed(op: str, place: int, output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        if output.numel() != 1:
            raise RuntimeError(
                f"{op}: output {place} has shape {list(output.shape)}; only a scalar's gradient can be left out"
            )
        if output.dtype.is_complex:
            raise RuntimeError(f"{op}: output {place} is complex; only a real scalar's gradient can be left out")
        return output.new_ones(output.shape)
    if require_tensor(op, given, "a gradient").shape != output.shape:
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
    for place, (tensor, edge) in enumerate(zip(tensors, edges, strict=True)):
        if edge not in captured and materialize_grads:
            captured[edge] = tensor.new_zeros(tensor.shape, requires_grad=create_graph)
        elif edge not in captured and not allow_unused:
            raise RuntimeError(
                f"grad: input {place} was not used in the graph; pass allow_unused=True if that is intended"
            )
    return tuple(map(captured.get, edges))
