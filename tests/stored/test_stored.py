"""What users stored with a release opens whole, and carries on to the values that the release computed."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.stored.runs import RUNS
from tests.support import assert_close

RECORDS = {path.parent: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/results.json")}


def stored(on_a_gpu):
    return [
        pytest.param(folder, name, id=f"{folder.name}-{name}", marks=[pytest.mark.slow] * (on_a_gpu and "text" in name))
        for folder, results in RECORDS.items()
        for name in results
        if name.endswith("cuda") == on_a_gpu
    ]


def check(folder, name):
    run = RUNS[name]
    for found, expected in zip(run.results(folder / f"{name}.{run.suffix}"), RECORDS[folder][name], strict=True):
        assert_close(found, expected, rtol=0, atol=run.tolerance * np.abs(expected).max())


def test_every_run_has_been_stored():
    assert {name for results in RECORDS.values() for name in results} == RUNS.keys()


@pytest.mark.parametrize(("folder", "name"), stored(on_a_gpu=False))
def test_it_carries_on(folder, name):
    check(folder, name)


@pytest.mark.parametrize(("folder", "name"), stored(on_a_gpu=True))
def test_it_carries_on_on_a_gpu(folder, name, cuda):
    check(folder, name)
