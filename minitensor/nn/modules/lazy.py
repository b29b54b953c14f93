"""Layers that take their input's size from the first call, and then become the ordinary layers."""

from typing import Any, ClassVar

from minitensor.core.parameter import Parameter, UninitializedBuffer, UninitializedParameter, is_lazy
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from minitensor.nn.modules.conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from minitensor.nn.modules.linear import Linear


class LazyModuleMixin(Module):
    """A subclass defines `initialize_parameters`, which gets the first call's arguments and materializes its tensors.

    Loading a state dict gives them shapes too. After that first call, the module's class is `cls_to_become`, if any.
    """

    cls_to_become: ClassVar[type[Module] | None] = None
    _was_called = False

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define initialize_parameters")

    def _uninitialized(self) -> dict[str, Any]:
        return {name: x for name, x in (self._parameters | self._buffers).items() if is_lazy(x)}

    def has_uninitialized_params(self) -> bool:
        return bool(self._uninitialized())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._was_called:
            return super().__call__(*args, **kwargs)
        self.initialize_parameters(*args, **kwargs)
        if left := list(self._uninitialized()):
            raise RuntimeError(f"{type(self).__name__}: initialize_parameters has left {left} without a shape")
        if self.cls_to_become:
            self.__class__ = self.cls_to_become  # type: ignore[assignment]
        self._was_called = True
        return self(*args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {prefix + name: x for name, x in self._uninitialized().items() if prefix + name in destination}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, x in self._uninitialized().items():
            if isinstance(saved := state_dict.get(prefix + name), Tensor):
                x.materialize(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class _LazyLayer(LazyModuleMixin):
    """Is made as the ordinary layer with an input size of 0, whose tensors then lose their shapes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)  # type: ignore[call-arg]
        for name, x in (self._parameters | self._buffers).items():
            if x is not None and x.ndim:
                kind = UninitializedParameter if isinstance(x, Parameter) else UninitializedBuffer
                setattr(self, name, kind(device=x.device, dtype=x.dtype))

    def _take_size(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Note the size of an input of this shape, and give the shapes of the layer's tensors."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        shapes = self._take_size(require_tensor(type(self).__name__, input).shape)
        if pending := self._uninitialized():
            for name, x in pending.items():
                x.materialize(shapes[name])
            self.reset_parameters()


class LazyLinear(_LazyLayer, Linear):
    """`Linear` without `in_features`."""

    cls_to_become = Linear

    def _take_size(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        self.in_features = shape[-1] if is_lazy(self.weight) else self.weight.shape[1]
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}


class _LazyConv(_LazyLayer):
    def _take_size(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if len(shape) - self._axes not in (1, 2) or (channels := shape[-1 - self._axes]) % self.groups:
            raise RuntimeError(
                f"{type(self).__name__}: expected channels that {self.groups} groups divide, and then {self._axes} "
                f"more dimensions; got shape {list(shape)}"
            )
        self.in_channels = channels
        first, second = (channels, self.out_channels)[:: 1 if self.transposed else -1]
        return {"weight": (first, second // self.groups, *self.kernel_size), "bias": (self.out_channels,)}


class _LazyNorm(_LazyLayer):
    def _take_size(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if len(shape) < 2:
            raise ValueError(f"{type(self).__name__}: expected an input of shape [N, C, ...], got {list(shape)}")
        self.num_features = shape[1]
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), shape[1:2])


class LazyConv1d(_LazyConv, Conv1d):
    """`Conv1d` without `in_channels`."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """`Conv2d` without `in_channels`."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """`Conv3d` without `in_channels`."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConv, ConvTranspose1d):
    """`ConvTranspose1d` without `in_channels`."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConv, ConvTranspose2d):
    """`ConvTranspose2d` without `in_channels`."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConv, ConvTranspose3d):
    """`ConvTranspose3d` without `in_channels`."""

    cls_to_become = ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """`BatchNorm1d` without `num_features`."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """`BatchNorm2d` without `num_features`."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """`BatchNorm3d` without `num_features`."""

    cls_to_become = BatchNorm3d
