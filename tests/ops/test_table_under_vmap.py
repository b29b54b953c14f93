"""The op table under `vmap`: each result and gradient is what a loop over the samples gives."""

import pytest

import minitensor as flow
from tests.ops.table import ROWS, updates
from tests.support import assert_close

pytestmark = pytest.mark.slow


def rolled(x):
    """A second sample that is as valid as the first."""
    return x.flatten().roll(1).view(x.shape) if x.is_floating_point() else x


def batched_places(row):
    places = range(len(row.inputs))
    return dict.fromkeys([tuple(places), *((place,) for place in places)])


@pytest.mark.parametrize("row", [row for row in ROWS if row.inputs and row.traces], ids=str)
def test_results_and_gradients_are_those_of_a_loop(row):
    tensors = [flow.tensor(x) for x in row.arrays(row.usual_dtype)]
    for places in batched_places(row):
        inputs = [flow.stack([x, rolled(x)]) if at in places else x.clone() for at, x in enumerate(tensors)]
        variables = [inputs[at].requires_grad_() for at in row.variables]
        in_dims = tuple(0 if at in places else None for at in range(len(inputs)))
        try:
            mapped = flow.vmap(lambda *samples: row.run(samples), in_dims, randomness="same")(*inputs)
        except RuntimeError as error:
            if "one tensor that they all share" in str(error) and (len(places) < len(inputs) or row in updates.ROWS):
                continue
            raise
        samples = ([x[sample] if at in places else x for at, x in enumerate(inputs)] for sample in range(2))
        looped = [flow.stack(column) for column in zip(*map(row.run, samples), strict=True)]
        if variables and looped[0].requires_grad:
            seed = flow.randn_like(looped[0])
            for results in (mapped, looped):
                results += flow.autograd.grad(results[0], variables, seed, materialize_grads=True)
        for ours, theirs in zip(mapped, looped, strict=True):
            assert ours.dtype is theirs.dtype
            assert_close(ours.double(), theirs.double(), rtol=1e-4, atol=1e-4)
