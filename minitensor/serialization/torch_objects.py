"""The names by which PyTorch's pickles refer to tensors and their kin, and what stands in for each."""

from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.devices import device
from minitensor.base.spec import Size
from minitensor.core.parameter import Parameter
from minitensor.core.pickling import rebuild
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor
from minitensor.serialization import plain_values
from minitensor.serialization.header import spec_from
from minitensor.serialization.limits import natural, naturals, of_type
from minitensor.serialization.unpickling import Maker


class TypedStorage(NamedTuple):
    storage: Storage
    dtype: dtypes.dtype
    start: int  # in elements: early versions saved views of storages


def _tensor(
    data: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any = False, hooks: Any = None, flags: Any = None
) -> Tensor:
    storage, dtype, start = of_type(TypedStorage, data)
    if flags and any(of_type(dict, flags).values()):
        raise ValueError("a tensor is a negated or conjugated view; save its clone()")
    shape, strides = spec_from([*of_type(tuple, shape)], dtype).shape, naturals([*of_type(tuple, strides)])
    offset, requires_grad = start + natural(offset), of_type(bool, requires_grad)
    return rebuild(Tensor, storage, offset, shape, strides, dtype, storage.device, requires_grad)


def _tensor_of_dtype(
    data: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, hooks: Any, dtype: Any, flags: Any = None
) -> Tensor:
    typed = of_type(TypedStorage, data)._replace(dtype=of_type(dtypes.dtype, dtype))
    return _tensor(typed, offset, shape, strides, requires_grad, hooks, flags)


def _parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Parameter:
    return Parameter(of_type(Tensor, data), of_type(bool, requires_grad))


_TENSOR = Maker(_tensor, passable=True)  # a tensor with attributes is pickled as a call that is handed this


def _tensor_with_attributes(maker: Any, kind: Any, arguments: Any, attributes: Any) -> Tensor:
    if maker is not _TENSOR or kind is not Tensor:
        raise ValueError("a tensor with attributes is not a plain one")
    return _tensor(*of_type(tuple, arguments))


STORAGE_NAMES = dtypes.OLD_NAMES | {dtypes.complex64: "ComplexFloat", dtypes.complex128: "ComplexDouble"}
NAMES: dict[str, Any] = {
    **plain_values.NAMES,
    **{f"torch.{name}": dtype for name, dtype in dtypes.ALL.items()},
    **{
        f"{package}.{kind}Storage": dtype
        for package in ("torch", "torch.cuda")
        for dtype, kind in STORAGE_NAMES.items()
    },
    "torch.storage.UntypedStorage": dtypes.uint8,
    "torch.Size": Maker(lambda sizes: Size(of_type(int, size) for size in of_type(tuple, sizes))),
    "torch.Tensor": Tensor,
    "torch.device": Maker(device),
    "torch.torch_version.TorchVersion": Maker(lambda text: of_type(str, text)),
    "torch._tensor._rebuild_from_type_v2": Maker(_tensor_with_attributes),
    "torch._utils._rebuild_parameter": Maker(_parameter),
    "torch._utils._rebuild_parameter_with_state": Maker(_parameter),
    "torch._utils._rebuild_tensor": _TENSOR,
    "torch._utils._rebuild_tensor_v2": _TENSOR,
    "torch._utils._rebuild_tensor_v3": Maker(_tensor_of_dtype),
}
