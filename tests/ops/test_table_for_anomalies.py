"""The op table under `detect_anomaly`: no op raises for a NaN that only passes through its own inner steps."""

import pytest

import minitensor as flow
from tests.ops.checks import gradients, inputs_of, with_gradients
from tests.ops.table import ROWS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("row", [row for row in ROWS if row.variables], ids=str)
@pytest.mark.parametrize("edge", [0, -flow.inf])
def test_only_a_nan_that_comes_out_is_an_anomaly(row, edge):
    tensors = inputs_of(row)
    for place in row.variables:
        tensors[place].view(-1)[::3] = edge
    with_gradients(row, tensors)

    def run():
        results = row.run(tensors)
        return results + gradients(results, [tensors[at] for at in row.variables], map(flow.ones_like, results))

    try:
        is_clean = not any(x.isnan().any() for x in run())
    except (RuntimeError, ValueError):
        pytest.skip("it refuses this value")
    if is_clean:
        with flow.autograd.detect_anomaly():
            run()
    else:
        with pytest.raises(RuntimeError, match="detect_anomaly"), flow.autograd.detect_anomaly():
            run()
