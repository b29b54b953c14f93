"""The loss of connectionist temporal classification, as a layer."""

from minitensor.core.tensor import Tensor
from minitensor.module.module import Module
from minitensor.nn import functional
from minitensor.ops.nn.ctc import Lengths


class CTCLoss(Module):
    """The negative log-probability of sequences of labels, over all their alignments with [T, N, C] in time."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__()
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        options = self.blank, self.reduction, self.zero_infinity
        return functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
