"""The tensor: a spec, a place in a storage, and a link to its history. `minitensor.methods` adds what it can do."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Self, overload

from minitensor.base import layouts
from minitensor.base.devices import device
from minitensor.base.dtypes import dtype
from minitensor.base.memory_formats import Format, lies_as
from minitensor.base.spec import Size, Spec, dimension
from minitensor.core.storage import Storage

if TYPE_CHECKING:
    from minitensor.core.node import Edge, Node
    from minitensor.core.views import ViewLink
    from minitensor.methods import TensorMethods
else:
    TensorMethods = object


class Tensor(TensorMethods):
    """An array of numbers on a device, which can record how it was computed. Make one with `minitensor.tensor`."""

    __module__ = "minitensor"
    __slots__ = ("__dict__", "__weakref__", "_edge", "_grad", "_idle_leaf", "_offset", "_spec", "_storage", "_view")

    _spec: Spec
    _storage: Storage
    _offset: int  # in bytes
    _edge: Edge | None  # where its gradient goes. For a view this may be stale: read it with `edge_of`
    _view: ViewLink | None
    _grad: Tensor | None
    _idle_leaf: Node  # set only once `requires_grad` has been turned off

    def __init_subclass__(cls, **options: object) -> None:
        if getattr(cls, "__torch_function__", None):  # libraries define such classes as they are imported
            cls.__new__ = staticmethod(check_subclass)  # type: ignore[assignment]
        super().__init_subclass__(**options)

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return self._spec.size

    @property
    def dtype(self) -> dtype:
        """The type of the elements."""
        return self._spec.dtype

    @property
    def device(self) -> device:
        """Where the elements are held, and where ops on them run."""
        return self._spec.device

    @property
    def ndim(self) -> int:
        """How many dimensions there are."""
        return self._spec.ndim

    @property
    def is_cpu(self) -> bool:
        """Whether the device is the CPU, with or without remat."""
        return self._spec.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a GPU, with or without remat."""
        return self._spec.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether the device is "meta", where a tensor has a shape but no values."""
        return self._spec.device.type == "meta"

    @property
    def layout(self) -> layouts.layout:
        """Always `strided`."""
        return layouts.strided

    @property
    def is_sparse(self) -> bool:
        """Always False: every tensor is dense and unquantised, and is on the CPU, on CUDA or on meta."""
        return False

    is_sparse_csr = is_nested = is_quantized = is_mkldnn = is_mps = is_xla = is_xpu = is_sparse

    def to_dense(self) -> Self:
        """The tensor itself, which is dense."""
        return self

    def is_inference(self) -> bool:
        """Always False, as the results of `inference_mode` are ordinary tensors."""
        return False

    def is_shared(self) -> bool:
        """Always False: another process gets a copy of a tensor."""
        return False

    def record_stream(self, stream: object) -> None:
        """Do nothing. Every stream of a GPU is its one queue, so memory is never reused too early."""

    @property
    def is_local(self) -> bool:
        """Always True: a tensor belongs to one rank. The name is OneFlow's."""
        return True

    @property
    def is_global(self) -> bool:
        """Always False, as OneFlow's global tensors are out of scope."""
        return False

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """`numel() * itemsize`, which for a view may differ from the size of its storage."""
        return self._spec.numel * self.itemsize

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or the size of one dimension."""
        return self._spec.size if dim is None else self._spec.shape[self._existing("size", dim)]

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        """How many elements apart neighbours lie, along every dimension or along one."""
        return self._spec.strides if dim is None else self._spec.strides[self._existing("stride", dim)]

    def _existing(self, op: str, dim: int) -> int:
        if not self._spec.ndim:
            raise IndexError(f"{op}: a 0-dim tensor has no dimension {dim}")
        return dimension(op, dim, self._spec.ndim)

    def dim(self) -> int:
        """`ndim`, as a method."""
        return self._spec.ndim

    def numel(self) -> int:
        """How many elements there are: the product of the sizes."""
        return self._spec.numel

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        """`itemsize`, as a method."""
        return self.itemsize

    def is_contiguous(self, memory_format: Format = None) -> bool:
        """Whether the strides are row-major and without gaps, or else those of `memory_format`."""
        return self._spec.is_contiguous if memory_format is None else lies_as(self._spec, memory_format)

    def get_device(self) -> int:
        """The index of the tensor's GPU, or -1 if it is on none."""
        index = self._spec.device.index
        return -1 if index is None else index

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of real floats."""
        return self._spec.dtype.is_floating_point

    def storage_offset(self) -> int:
        """How many elements into its storage this tensor starts."""
        return self._offset // self.itemsize

    def untyped_storage(self) -> Storage:
        """The storage that this tensor shares with its views."""
        return self._storage

    def data_ptr(self) -> int:
        """The address of the first element, or 0 on the meta device."""
        return 0 if self.is_meta else self._storage.data_ptr() + self._offset

    @property
    def _version(self) -> int:
        return self._storage.version

    def _register_storage_delete_hook(self, hook: Callable[[], object]) -> None:
        """Call `hook()` once, when the storage is destroyed and before its bytes are freed."""
        self._storage.add_delete_hook(hook)

    def __len__(self) -> int:
        if not self._spec.ndim:
            raise TypeError("len() of a 0-dim tensor")
        return self._spec.shape[0]

    __hash__ = object.__hash__


def check_subclass(cls: type, *args: object, **kwargs: object) -> None:
    if getattr(cls, "__torch_function__", None):
        raise NotImplementedError(f"{cls.__name__}: __torch_function__ is not supported; no op would call it")


_new = object.__new__


def wrap(spec: Spec, storage: Storage, offset: int = 0, kind: type[Tensor] = Tensor) -> Tensor:
    """A tensor with no history. The caller answers for the spec lying within the storage."""
    tensor = _new(kind)
    tensor._spec = spec
    tensor._storage = storage
    tensor._offset = offset
    tensor._edge = tensor._view = tensor._grad = None
    return tensor


def require_tensor(op: str, value: object, name: str = "input") -> Spec:
    """The spec of an argument that has to be a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
    return value._spec
