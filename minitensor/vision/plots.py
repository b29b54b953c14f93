"""Training curves."""

from collections.abc import Sequence

from minitensor.base.paths import StrPath
from minitensor.utils.figures import drawing, plot_format

__all__ = ["plot_curves", "plot_format"]


def plot_curves(path: StrPath, loss: Sequence[float], accuracy: Sequence[float]) -> None:
    """Draw the loss of each step, and the held-out accuracy (0 to 1) before training and after each epoch."""
    epochs = len(accuracy) - 1
    with drawing(path, (9, 3.5)) as figure:
        left, right = figure.subplots(1, 2, sharex=True)
        left.plot([epochs * step / len(loss) for step in range(1, len(loss) + 1)], loss, linewidth=1)
        left.set(title="Training loss", xlabel="epoch", ylabel="cross-entropy", ylim=(0, None))
        right.plot([100 * share for share in accuracy], marker="o", clip_on=False)
        right.set(title="Held-out accuracy", xlabel="epoch", ylabel="%", ylim=(0, 100))
        for axes in (left, right):
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)
