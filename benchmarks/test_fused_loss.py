import pytest

import minitensor as flow
from benchmarks.sides import Side
from benchmarks.targets import at_most

SHAPE = TOKENS, WIDTH, CLASSES = 2048, 768, 50_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fused_loss(dtype, race, report):
    with Side("minitensor") as fused, Side("minitensor") as unfused, Side("tuned") as theirs:
        sides = fused, unfused, theirs
        for side, form in zip(sides, ("fused", "unfused", "unfused"), strict=True):
            side.set_up("attending.head_loss", form, dtype, *SHAPE)
            side.step()
        seconds = race(sides, rounds=3, summary=min)
    losses, peaks = zip(*(side.result for side in sides), strict=True)
    assert losses == pytest.approx([losses[-1]] * 3, 1e-5 if dtype == "float32" else 1e-2)
    logits = TOKENS * CLASSES * getattr(flow, dtype).itemsize
    row = {"dtype": dtype} | {
        name: round(1e3 * x) for name, x in zip(("Fused", "Unfused", "PyTorch, unfused"), seconds, strict=True)
    }
    row |= {"Time (1.15x of unfused)": at_most(seconds[0] / seconds[1], 1.15)}
    row |= {
        "Memory (0.2x of the logits)": at_most(peaks[0] / logits, 0.2),
        "Unfused memory": f"{peaks[1] / logits:.2f}x",
    }
    report(f"The loss of {TOKENS} tokens of width {WIDTH} over {CLASSES} classes, forward and backward, in ms", row)
