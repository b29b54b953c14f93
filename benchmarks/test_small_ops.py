import pytest

from benchmarks.sides import Side
from benchmarks.table import against_baseline
from benchmarks.targets import at_most
from benchmarks.workloads import SMALL_OP_REPEATS

STATEMENTS = [
    "a + b", "leaf + b", "a * 2.0", "a.add_(b)", "flow.relu(a)", "a.exp()", "a > b", "a.sum()", "a.mean(0)",
    "a.softmax(1)", "a @ b", "flow.cat([a, b])", "a.clone()", "a.view(16)", "a.t()", "a[1]", "a[:, 1:3]",
    "flow.zeros(4, 4)", "flow.randn(4, 4)", "a.sum().item()", "a.reshape(2, 8)", "a.chunk(2)", "a.double()",
    "(leaf * b).sum().backward()",
]  # fmt: skip


@pytest.fixture(scope="module")
def sides(rivals, pytestconfig):
    if checkout := pytestconfig.getoption("baseline"):
        with Side("minitensor", checkout) as baseline:
            yield *rivals, baseline
    else:
        yield rivals


@pytest.mark.parametrize("statement", STATEMENTS)
def test_small_op(statement, sides, race, report):
    for side in sides:
        side.set_up("small_op", statement)
        side.step()
    # The fastest round, since a neighbour on the machine can double times this short for a second on end.
    times = race(sides, rounds=15, steps=3, summary=min)
    ours, theirs, *_ = (seconds / SMALL_OP_REPEATS * 1e6 for seconds in times)
    row = {"Op": f"`{statement}`", "minitensor": f"{ours:.2f} us", "PyTorch": f"{theirs:.2f} us"}
    gain = against_baseline(race.rounds[0], race.rounds[2]) if len(sides) > 2 else {}
    report("Small ops on 4 x 4 tensors", row | {"Cost (1.5x)": at_most(ours / theirs, 1.5)} | gain)
