import numpy as np
from hypothesis import given, settings

import minitensor as flow
from minitensor.ops.nn.pooling import max_pool2d
from tests.autograd.programs import INPUTS, programs, run_on_arrays, run_on_tensors
from tests.support import assert_close

STEP = 1e-6


def finite_differences(program, detached):
    gradients = [np.zeros_like(array) for array in INPUTS]
    for place, gradient in enumerate(gradients):
        for index in np.ndindex(gradient.shape):
            for sign in (1, -1):
                nudged = [array.copy() for array in INPUTS]
                nudged[place][index] += sign * STEP
                gradient[index] += sign * run_on_arrays(program, nudged, detached)[1] / (2 * STEP)
    return gradients


@settings(max_examples=150)
@given(programs)
def test_values_equal_numpys_and_gradients_equal_finite_differences(program):
    expected_values, _, detached = run_on_arrays(program, INPUTS)
    expected_gradients = finite_differences(program, detached)
    for guarded in (True, False):
        leaves, values, loss = run_on_tensors(program, flow, max_pool2d, guarded)
        for value, expected in zip(values, expected_values, strict=True):
            assert_close(value, expected, rtol=1e-10, atol=1e-12)
        try:
            loss.backward()
        except RuntimeError as error:
            if guarded or "modified by an inplace operation" not in str(error):
                raise
            return
        for leaf, expected in zip(leaves, expected_gradients, strict=True):
            assert_close(leaf.grad, expected)
        assert len({leaf.grad.data_ptr() for leaf in leaves}) == len(leaves)
