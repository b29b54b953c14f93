"""How long a new process takes to its first step, with and without kernels on disk."""

import pytest

from benchmarks.sides import Side
from benchmarks.targets import at_most


@pytest.mark.parametrize(("cache", "limit"), [("warm", 3), ("cold", 90)])
def test_start_up(cache, limit, tmp_path, race, report):
    if cache == "warm":
        with Side("minitensor", MINITENSOR_CACHE=str(tmp_path)) as side:
            side.set_up("training_step", 8, None)
            side.step()
    with Side("minitensor", MINITENSOR_CACHE=str(tmp_path)) as side:
        first = side.set_up("training_step", 8, None) + side.step()[0][0]
        (later,) = race([side], rounds=3)
    row = {"Kernel cache": cache, "Import, model and first step": f"{first:.2f} s", "A later step": f"{later:.2f} s"}
    report(
        "Start-up, ResNet-50 at batch 8", row | {"Limit": f"{limit} s", "Extra": at_most(first - later, limit, " s")}
    )
