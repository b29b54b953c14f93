"""The name by which older PyTorch programs make a leaf."""

from minitensor.core.history import detach, requires_grad_
from minitensor.core.tensor import Tensor


class _AnyTensor(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor)


class Variable(metaclass=_AnyTensor):
    """`Variable(data, requires_grad)` is `data.detach().requires_grad_(requires_grad)`. Every tensor counts as one."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:  # type: ignore[misc]
        return requires_grad_(detach(data), requires_grad)
