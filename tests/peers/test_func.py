"""`vmap` and `func` against PyTorch's, where a loop could not tell what is right."""

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_close

torch = pytest.importorskip("torch")


def input_only_gradient(library, x, w):
    """A Function that runs a backward pass of its own, as one of transformers' losses has."""

    class InputOnly(library.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with library.enable_grad():
                y = (x * w).sin()
            ctx.save_for_backward(x, y)
            return y.detach()

        @staticmethod
        def backward(ctx, g):
            x, y = ctx.saved_tensors
            return library.autograd.grad(y, x, g)[0]

    return InputOnly.apply(x * w)


@pytest.mark.parametrize(
    "program",
    [
        lambda T, x, w: T.vmap(lambda a, b: a.sum() * b, (None, 1), 1)(w, x),
        lambda T, x, w: T.vmap(lambda row, at: row[at] * w, (0, 0))(x, T.tensor([[2, 0], [-1, 1]])),
        lambda T, x, w: T.vmap(lambda row: row.float() * row[0, 0])(x * w),
        lambda T, x, w: T.vmap(T.func.grad(lambda row: (row * w).softmax(-1)[0, 1]))(x),
        lambda T, x, w: T.func.jvp(lambda x: (x * w).tanh().cumsum(1), (x,), (x.detach() + 1,))[1],
        lambda T, x, w: T.func.jacrev(lambda x, w: {"y": (x[0] @ w).exp()}, (0, 1))(x, w)["y"][1],
        lambda T, x, w: T.func.jacfwd(lambda w: (x @ w).sin())(w),
        lambda T, x, w: T.func.hessian(lambda w: (x @ w).sin())(w),
        lambda T, x, w: T.autograd.functional.hessian(lambda *xs: (xs[0] @ xs[1]).sin().sum(), (x, w), True)[0][1],
        input_only_gradient,
    ],
)
def test_results_and_their_gradients(program):
    results = []
    for library in (flow, torch):
        rng = np.random.default_rng(0)
        leaves = [library.tensor(rng.normal(size=shape), requires_grad=True) for shape in ((2, 3, 4), (4,))]
        y = program(library, *leaves)
        results.append([y, *library.autograd.grad(y.square().sum(), leaves)])
    for ours, theirs in zip(*results, strict=True):
        assert f"torch.{ours.dtype.name}" == str(theirs.dtype)
        assert_close(ours, theirs.detach().numpy())
