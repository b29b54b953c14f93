"""A table of learned vectors."""

from typing import Self

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn import init
from minitensor.ops.nn.embedding import embedding, padding_row
from minitensor.ops.tensor.creation import empty

_DEFAULTS = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}


class Embedding(Module):
    """Looks up a learned vector for each index. The one at `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = num_embeddings, embedding_dim
        if sparse:
            raise NotImplementedError("Embedding: sparse=True is not supported; gradients are always dense")
        if _weight is not None and _weight.shape != shape:
            raise ValueError(f"Embedding: expected a weight of shape {list(shape)}, got {list(_weight.shape)}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_row("Embedding", padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight = Parameter(empty(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer on the memory of a matrix, which by default it does not train."""
        if require_tensor("Embedding", embeddings, "embeddings").ndim != 2:
            raise ValueError(f"Embedding: expected a matrix, got shape {list(embeddings.shape)}")
        rows, columns = embeddings.shape
        return cls(rows, columns, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    def reset_parameters(self) -> None:
        """Draw every value from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        options = [f"{name}={getattr(self, name)}" for name, usual in _DEFAULTS.items() if getattr(self, name) != usual]
        return ", ".join([str(self.num_embeddings), str(self.embedding_dim), *options])
