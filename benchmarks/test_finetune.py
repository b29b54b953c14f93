"""transformers' Trainer on SmolLM2-135M in float32, 4 x 256 tokens: against PyTorch, and under a budget."""

import pytest

from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_least, at_most

pytest.importorskip("peft")

WARM_STEPS, ROUNDS = 2, 5  # the first step makes the optimizer's state, so it is the second whose order repeats
TITLE = "Fine-tuning with Trainer"


def gibibytes(side):
    return f"{side.memory()[0] / 2**30:.2f} GiB"


@pytest.mark.parametrize(
    ("work", "options", "budget"),
    [pytest.param("Full", [], "600MB", id="full"), pytest.param("LoRA", ["--lora"], "500MB", id="lora")],
)
def test_against_pytorch_and_the_plain_step(work, options, budget, tmp_path, race, report):
    def started(name, *more, budget=None):
        runner = ["-m", "minitensor", *(["--budget", budget] if budget else [])] if name == "minitensor" else []
        return Side(name, command=[*runner, "-m", "benchmarks.finetuning", "--output", tmp_path, *options, *more])

    def warmed(side):
        for _ in range(WARM_STEPS):
            side.step()
        return side

    with started("default") as untuned:  # which holds less memory than when it is tuned
        their_peak = gibibytes(warmed(untuned))
    with started("minitensor", budget=budget) as first:  # so that the compiler's memory is not measured
        warmed(first)
    with started("minitensor") as plain, started("minitensor", budget=budget) as tight, started("tuned") as tuned:
        plain_seconds, tight_seconds, tuned_seconds = race([*map(warmed, (plain, tight, tuned))], ROUNDS)
        error = max(abs(ours / theirs - 1) for ours, theirs in zip(plain.result, tuned.result, strict=True))
        tight.ask("checkpoint")
        plain.step(), tight.step()
        plain_peak, tight_peak = gibibytes(plain), gibibytes(tight)
        losses, weights = plain.result, plain.ask("digest")
        assert (tight.result, tight.ask("digest")) == (losses, weights)
    with started("minitensor", "--resume", tmp_path / f"checkpoint-{WARM_STEPS + ROUNDS}", budget=budget) as resumed:
        assert (resumed.step()[1], resumed.ask("digest")) == (losses[-1:], weights)

    plain_rounds, tight_rounds, tuned_rounds = race.rounds
    speed, spread = paired_ratio(tuned_rounds, plain_rounds)
    row = {"Work": work, "Step": f"{plain_seconds:.2f} s", "Against": f"tuned PyTorch, {tuned_seconds:.2f} s"}
    row |= {"Ratio": f"{at_least(speed, 1.1)} (speed 1.1)", "Spread": f"{spread:.2f}"}
    row |= {"Resident": plain_peak, "PyTorch's": their_peak}
    report(TITLE, row | {"Losses": f"{losses[0]:.3f} to {losses[-1]:.3f}, within {error:.4%} of PyTorch's"})
    cost, spread = paired_ratio(tight_rounds, plain_rounds)
    row |= {"Work": f"{work}, {budget}", "Step": f"{tight_seconds:.2f} s", "Against": f"plain, {plain_seconds:.2f} s"}
    row |= {"Ratio": f"{at_most(cost, 1.35)} (time 1.35)", "Spread": f"{spread:.2f}", "Resident": tight_peak}
    report(TITLE, row | {"Losses": "the same bits, after a resume too"})
    assert error <= 0.005
