"""Pickling and deep copies. Tensors that share a storage go on sharing it; history and hooks are left behind."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from minitensor.base import mode
from minitensor.base.devices import device
from minitensor.base.dtypes import dtype
from minitensor.base.spec import make_spec
from minitensor.core import exchange, history
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap


def rebuild(
    kind: type[Tensor],
    storage: Storage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: dtype,
    device: device,
    requires_grad: bool,
) -> Tensor:
    """A tensor from its parts, with `offset` in elements. Pickles refer to this, so it keeps its place and name."""
    spec = make_spec(shape, dtype, device, strides)
    if storage.device is not device:
        raise ValueError(f"a tensor on {device} cannot use a storage on {storage.device}")
    if offset < 0 or (spec.numel and offset * dtype.itemsize + spec.extent > storage.nbytes()):
        raise ValueError(
            f"a {spec} tensor with strides {list(strides)} and offset {offset} does not fit in {storage.nbytes()} bytes"
        )
    tensor = history.requires_grad_(wrap(spec, storage, offset * dtype.itemsize, kind), requires_grad)
    if mode.current().region and not tensor.is_meta:
        exchange.peek(tensor, partial(exchange.known_by_values, tensor))
    return tensor


def _parts(tensor: Tensor, storage: Storage) -> tuple[Any, ...]:
    spec = tensor._spec
    layout = tensor.storage_offset(), spec.shape, spec.strides, spec.dtype, spec.device
    return type(tensor), storage, *layout, history.requires_grad(tensor)


def reduce(self: Tensor) -> tuple[Any, ...]:
    return rebuild, _parts(self, self._storage), vars(self) or None


def deepcopy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    region = mode.current().region
    if history.grad_fn(self) and not mode.current().is_rerun:  # where even a leaf that is an input has a history
        raise RuntimeError("deepcopy: only leaf tensors can be copied this way; use clone() or detach()")
    with mode.using(region=None):  # a checkpoint knows the copy by its source, with no need to read it
        result = memo[id(self)] = rebuild(*_parts(self, copy.deepcopy(self._storage, memo)))
    if region:
        region.note(("deepcopy",), (self,), (result,), False)
    vars(result).update(copy.deepcopy(vars(self), memo))
    if self._grad is not None:
        result._grad = copy.deepcopy(history.detach(self._grad), memo)
    return result
