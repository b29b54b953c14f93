"""The records of copies and casts, which the layers above need before there are any other ops."""

from typing import Any

from minitensor.base import mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, broadcast, make_spec
from minitensor.vm.executor import prepared
from minitensor.vm.runtime import prepare
from minitensor.vm.storage import VmStorage
from minitensor_kernels import layout


def _infer_clone(x: Spec, dtype: dtype) -> Spec:
    return make_spec(x.shape, dtype, x.device, layout.dense_strides(x.shape, x.dense_order()))


def _infer_copy(target: Spec, source: Spec) -> Spec:
    if broadcast(target, source) != target.shape:
        raise RuntimeError(f"a source of shape {list(source.shape)} does not fit into {list(target.shape)}")
    return target


CLONE = Op(
    "clone", "x", _infer_clone, lambda plan, out, x, dtype: plan.map({out: x}), {"x": lambda g: g},
    attrs="dtype", order=Order.KEEP, ends_in_map=True, takes_expressions="x", only_moves=True,
)  # fmt: skip
CONTIGUOUS = Op(
    "contiguous", "x", Spec.like, lambda plan, out, x: plan.map({out: x}), {"x": lambda g: g},
    order=Order.ANY, only_moves=True,
)  # fmt: skip
COPY_ = Op(
    "copy_", "target source", _infer_copy, lambda plan, out, target, source: plan.map({out: source}),
    {"target": lambda g: g.new_zeros(()).expand(g.shape), "source": lambda g: g},
    numbers="source", mutates=1, order=Order.ANY, only_moves=True,
)  # fmt: skip


def _run(op: Op, attrs: tuple[Any, ...], spec: Spec, storage: VmStorage, offset: int) -> VmStorage:
    mode.side_effect()
    key = op, attrs, spec, storage.tag, not offset & 15
    call = prepared.get(key) or prepare(key)
    return call.run(call, [storage, offset])[0]


def row_major_copy(spec: Spec, storage: VmStorage, offset: int = 0) -> VmStorage:
    return _run(CONTIGUOUS, (), spec, storage, offset)


def cast(spec: Spec, storage: VmStorage, offset: int, dtype: dtype) -> tuple[Spec, VmStorage]:
    return _infer_clone(spec, dtype), _run(CLONE, (dtype,), spec, storage, offset)


def in_standard_order(storage: VmStorage) -> VmStorage:
    """The storage itself, or an untagged copy if it is tagged."""
    return row_major_copy(storage.tag.like(), storage) if type(storage.tag) is Spec else storage
