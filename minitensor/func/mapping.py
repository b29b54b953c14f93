"""`vmap`, which runs a function of one sample on a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.devices import device
from minitensor.base.nesting import children, leaves, refilled
from minitensor.base.spec import dimension
from minitensor.core.batching import Level
from minitensor.core.tensor import Tensor
from minitensor.func.rules import run_batched
from minitensor.ops.tensor.creation import arange, full
from minitensor.ops.tensor.joining import cat
from minitensor.vm.executor import Call

_SPREAD = 0x5851F42D4C957F2D  # odd, so that no two seeds become one


class _Batch(Level):
    def __init__(self, size: int, randomness: str) -> None:
        super().__init__(size)
        self._randomness, self._outer = randomness, mode.current().batch

    def compute(self, call: Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if mode.current().autocast is None:
            return run_batched(self, call, inputs)
        with mode.using(autocast=None):  # it has cast the inputs already
            return run_batched(self, call, inputs)

    def seed(self, drawn: Any, where: device) -> Any:
        if self._randomness == "error":
            raise RuntimeError("vmap: the function draws random numbers; pass randomness='different' or 'same'")
        seed = drawn if self._outer is None else self._outer.seed(drawn, where)
        if self._randomness == "same":
            return seed
        seed = seed if isinstance(seed, Tensor) else full((), seed, dtype=dtypes.int64, device=where)
        return self.sample(seed * _SPREAD + arange(self.size, device=where))


def _dims_of(name: str, dims: Any, values: Any, depth: int = 0) -> list[int | None]:
    """One for each leaf of `values`. `dims` is nested as they are, but may stop short with one for all that is left."""
    if dims is None or type(dims) is int:
        return [dims] * len(leaves(values))
    given, items = dict(children(dims, depth) or ()), children(values, depth)
    if items is None or not isinstance(dims, tuple | list | dict) or given.keys() != dict(items).keys():
        raise ValueError(f"vmap: {name} must be an integer, None, or nested as the values are, but it has {dims!r}")
    return [dim for key, item in items for dim in _dims_of(name, given[key], item, depth + 1)]


def _samples_first(x: Any, dim: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"vmap: only a tensor can be mapped over, not {type(x).__name__}; give it an in_dim of None")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"vmap: an input of shape {list(x.shape)} has no dimension {dim} to map over")
    return x.movedim(dim, 0) if dim else x


def _output(level: Level, x: Any, dim: int | None) -> Any:
    if dim is None:
        if level.holds(x):
            raise ValueError("vmap: an output differs between the samples, so its out_dim cannot be None")
        return x
    if not isinstance(x, Tensor):
        raise ValueError(f"vmap: the function must return tensors, not {type(x).__name__}; or give an out_dim of None")
    return level.whole(x).movedim(0, dimension("vmap", dim, x.ndim + 1)) if dim else level.whole(x)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives `func` of each slice along `in_dims`, stacked along `out_dims`, and calls it only once.

    A dimension of None is for a value that all samples share, as they do keyword arguments. `randomness` says whether
    their draws are the "same" or "different". `chunk_size` saves memory, by taking only so many samples at a time.
    """
    if not callable(func):
        raise TypeError(f"vmap: expected a function, not {type(func).__name__}")
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'same' or 'different', not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be None or at least 1, not {chunk_size}")
    if chunk_size is not None and randomness == "same":
        raise NotImplementedError("vmap: chunk_size cannot be used with randomness='same'")

    def run(size: int, args: Any, wholes: dict[int, Tensor], kwargs: Any) -> tuple[Any, list[int | None]]:
        level = _Batch(size, randomness)
        samples = [level.sample(wholes[place]) if place in wholes else x for place, x in enumerate(leaves(args))]
        result = mode.call_using(functools.partial(func, *refilled(args, samples), **kwargs), batch=level)
        is_alone = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
        dims = _dims_of("out_dims", out_dims[0] if is_alone else out_dims, result)
        return refilled(result, [_output(level, *each) for each in zip(leaves(result), dims, strict=True)]), dims

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        inputs = enumerate(zip(leaves(args), _dims_of("in_dims", in_dims, args), strict=True))
        wholes = {place: _samples_first(x, dim) for place, (x, dim) in inputs if dim is not None}
        if len(sizes := {len(x) for x in wholes.values()}) != 1:
            raise ValueError(f"vmap: expected inputs to map over, all of one size, but the sizes are {sorted(sizes)}")
        if chunk_size is None or max(sizes) <= chunk_size:
            return run(max(sizes), args, wholes, kwargs)[0]
        chunks = zip(*(x.split(chunk_size) for x in wholes.values()), strict=True)
        runs = [run(len(chunk[0]), args, dict(zip(wholes, chunk, strict=True)), kwargs) for chunk in chunks]
        (first, dims), columns = runs[0], zip(*(leaves(result) for result, _ in runs), strict=True)
        return refilled(first, [x[0] if dim is None else cat(x, dim) for x, dim in zip(columns, dims, strict=True)])

    return mapped
