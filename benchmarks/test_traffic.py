"""The bytes and the launches of the CUDA training steps, beside those of an earlier commit."""

import pytest

from benchmarks import traffic
from benchmarks.targets import at_least

pytest.importorskip("numba_cuda")

EARLIER = "f8d18cf"
# What `python -m benchmarks.traffic` counts there: launches, gigabytes, and those gigabytes less attention's.
EARLIER_COUNTS = {"resnet50": (1286, 30.937, 30.937), "gpt2": (13394, 267.610, 98.958)}
LEAST_SAVING = {"resnet50": 15, "gpt2": 25}


@pytest.mark.parametrize("model", traffic.STEPS)
def test_traffic(model, report):
    launches, (count, total, without_attention) = traffic.count(model), EARLIER_COUNTS[model]
    gigabytes = sum(launch.nbytes for launch in launches) / 1e9
    outside = sum(launch.nbytes for launch in launches if "attention" not in launch.op) / 1e9
    report(
        f"What a step in a Graph moves on sm_90, now and at {EARLIER}",
        {
            "Model": model,
            "Launches": f"{len(launches)} / {count}",
            "GB": f"{gigabytes:.1f} / {total:.1f}",
            "GB outside attention": f"{outside:.1f} / {without_attention:.1f}",
            "Saved there": at_least(100 * (1 - outside / without_attention), LEAST_SAVING[model], "%"),
        },
    )
