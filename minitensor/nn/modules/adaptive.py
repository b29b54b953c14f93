"""The adaptive softmax (Grave and others, 2017), for a large vocabulary in which few words are common."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base import devices, dtypes
from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn import functional
from minitensor.nn.modules.container import ModuleList, Sequential
from minitensor.nn.modules.linear import Linear
from minitensor.ops.tensor.joining import cat


class ASMoutput(NamedTuple):
    output: Tensor  # the log-probability of each target
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Cuts the classes, commonest first, at `cutoffs`. The head scores the first part, and each other part as a whole.

    Each of those has a classifier of its own, `div_value` times narrower than the last, that sees only its own targets.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.cutoffs = [*cutoffs, n_classes]
        if not len(cutoffs) or any(low >= high or high % 1 for low, high in itertools.pairwise([0, *self.cutoffs])):
            raise ValueError(
                f"{self._get_name()}: cutoffs must be rising integers from 1 to {n_classes - 1}, got {cutoffs}"
            )
        self.in_features, self.n_classes, self.div_value, self.head_bias = in_features, n_classes, div_value, head_bias
        self.shortlist_size, self.n_clusters = cutoffs[0], len(cutoffs)
        self.head_size = self.shortlist_size + self.n_clusters
        self.head, self.tail = Linear(in_features, self.head_size, head_bias, device, dtype), ModuleList()
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // div_value**number)
            sizes = (in_features, width), (width, high - low)
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in sizes)))

    def reset_parameters(self) -> None:
        """Draw the values of every linear layer again."""
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> ASMoutput:
        if target_.ndim > 1 or input_.shape != (*target_.shape, self.in_features):
            raise RuntimeError(
                f"{self._get_name()}: expected shapes [N, {self.in_features}] and [N], or those without N, "
                f"got {list(input_.shape)} and {list(target_.shape)}"
            )
        x, labels = input_.reshape(-1, self.in_features), target_.reshape(-1)
        if (is_bad := (labels < 0) | (labels >= self.n_classes)).any():
            raise RuntimeError(
                f"{self._get_name()}: target {int(labels[is_bad][0])} is not among {self.n_classes} classes"
            )
        in_head, losses = labels, x.new_zeros(len(x))
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            if len(rows := (is_in := (labels >= low) & (labels < high)).nonzero()[:, 0]):
                within = functional.cross_entropy(self.tail[number](x[rows]), labels[rows] - low, reduction="none")
                losses = losses.index_copy(0, rows, within)
                in_head = in_head.masked_fill(is_in, self.shortlist_size + number)
        losses = losses + functional.cross_entropy(self.head(x), in_head, reduction="none")
        return ASMoutput(-losses.view(target_.shape), losses.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all classes."""
        common, *parts = self.head(input).log_softmax(-1).split([self.shortlist_size, *[1] * self.n_clusters], -1)
        return cat([common, *(x + tail(input).log_softmax(-1) for x, tail in zip(parts, self.tail, strict=True))], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class of each row. Only rows that the head cannot settle go through the other classifiers."""
        best = self.head(input).argmax(-1)
        if (is_rare := best >= self.shortlist_size).any():
            best[is_rare] = self.log_prob(input[is_rare]).argmax(-1)
        return best
