"""Decompositions of matrices that take several blocks, that lack rank, or that have none."""

import numpy as np
import pytest

import minitensor as flow
from minitensor import linalg
from tests.ops.table.row import tensor
from tests.support import assert_close, assert_same

slow = pytest.mark.slow


def matrices(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_near(actual, expected, scale=1):
    assert_close(actual.cpu(), expected, 0, 1e-11 * scale)


def assert_orthonormal(columns):
    assert_near(columns.mT @ columns, np.eye(columns.shape[-1]))


def test_the_common_decompositions_of_a_small_matrix():
    a = matrices(3, 3)
    assert_near(linalg.inv(tensor(a)), np.linalg.inv(a))
    assert_near(linalg.cholesky(tensor(a @ a.T)), np.linalg.cholesky(a @ a.T))
    assert_near(linalg.svdvals(tensor(a)), np.linalg.svdvals(a))


@slow
def test_systems_of_several_panels(device):
    a, b = matrices(2, 70, 70), matrices(70, 3)
    definite = a @ a.mT + np.eye(70)
    assert_near(linalg.solve(tensor(a), tensor(b)), np.linalg.solve(a, b), 10)
    assert_near(linalg.cholesky(tensor(definite), upper=True), np.linalg.cholesky(definite).mT)
    for ours, theirs in zip(linalg.slogdet(tensor(a)), np.linalg.slogdet(a), strict=True):
        assert_near(ours, theirs)


@slow
@pytest.mark.parametrize("shape", [(70, 40), (40, 70)])
def test_factors_of_several_panels(shape):
    a = matrices(*shape)
    p, lower, upper = linalg.lu(tensor(a))
    assert_near(p @ lower @ upper, a)
    assert lower.abs().max() == 1
    for ours, theirs in zip(linalg.qr(tensor(a)), np.linalg.qr(a), strict=True):
        assert_near(ours, theirs)


HARD = {
    "full": lambda: matrices(150, 135),
    "rank 3": lambda: matrices(80, 3) @ matrices(3, 70),
    "ones": lambda: np.ones((70, 70)),
    "zeros": lambda: np.zeros((5, 4)),
    "graded": lambda: matrices(70, 70) * np.logspace(0, -40, 70),
    "equal values": lambda: np.linalg.qr(matrices(70, 70))[0],
    "huge": lambda: matrices(6, 9) * 1e300,
    "tiny": lambda: matrices(6, 9) * 1e-300,
}


@slow
@pytest.mark.parametrize("name", HARD)
def test_svd(name):
    a = HARD[name]()
    u, s, vh = linalg.svd(tensor(a))
    assert_near(s, np.linalg.svdvals(a), abs(a).max())
    assert_near(u[:, : len(s)] * s @ vh[: len(s)], a, abs(a).max())
    assert_orthonormal(u)
    assert_orthonormal(vh)


@slow
@pytest.mark.parametrize("name", HARD)
def test_eigh(name):
    a = HARD[name]()
    a = a[: min(a.shape), : min(a.shape)]
    values, vectors = linalg.eigh(tensor(a + a.T))
    assert_near(values, np.linalg.eigvalsh(a + a.T), abs(a).max())
    assert_near(vectors * values @ vectors.mT, a + a.T, abs(a).max())
    assert_orthonormal(vectors)


@slow
@pytest.mark.parametrize("name", [name for name in HARD if name not in ("huge", "tiny")])
def test_squaring_leaves_an_svd_all_the_digits_of_float32(name):
    a = HARD[name]().astype("float32")
    exact = np.linalg.svdvals(a.astype("float64"))
    u, s, vh = (x.double() for x in linalg.svd(tensor(a), full_matrices=False))
    for values in s, linalg.svdvals(tensor(a)).double():
        assert_close(values, exact, 0, 2.0**-23 * exact[0])
    assert_close(u * s @ vh, a.astype("float64"), 0, 2.0**-22 * exact[0])
    assert_close(u.mT @ u, np.eye(len(s)), 0, 2.0**-22)


@slow
@pytest.mark.parametrize("shape", [(3, 2, 5, 5), (1, 1), (150, 150)], ids=str)
def test_every_routine_on_each_device(shape, device):
    a, b = matrices(*shape), matrices(shape[-1], 130)
    assert_near(linalg.solve(tensor(a), tensor(b)), np.linalg.solve(a, b), 1000)
    for ours, theirs in zip(linalg.qr(tensor(a)), np.linalg.qr(a), strict=True):
        assert_near(ours, theirs)
    values, vectors = linalg.eigh(tensor(a + a.mT))
    assert_near(values, np.linalg.eigvalsh(a + a.mT))
    assert_near(vectors * values[..., None, :] @ vectors.mT, a + a.mT)


@slow
def test_a_bad_pivot_is_refused():
    for pivot in -7, 0, 3:
        with pytest.raises(RuntimeError, match=f"between 1 and 2, got {pivot}"):
            flow.lu_unpack(flow.eye(2), flow.tensor([1, pivot], dtype=flow.int32))


@slow
def test_the_sweeps_that_a_graph_cannot_skip_change_no_bit():
    a = tensor(matrices(66, 66))
    for traced, eager in zip(flow.nn.Graph.trace(lambda a: tuple(linalg.svd(a)))(a), linalg.svd(a), strict=True):
        assert_same(traced, eager)


@slow
def test_matrices_of_low_rank():
    a, b = HARD["rank 3"](), matrices(80, 2)
    assert linalg.matrix_rank(tensor(a)) == 3
    assert_near(linalg.lstsq(tensor(a), tensor(b)).solution, np.linalg.lstsq(a, b)[0])
    for x in (a, a.T):
        u, s, v = flow.svd_lowrank(tensor(x), 5)
        assert_near(u * s @ v.mT, x)
    assert_near(flow.pca_lowrank(tensor(a), 3).S, np.linalg.svdvals(a - a.mean(0))[:3])


@slow
def test_a_matrix_may_be_overwritten_once_its_singular_values_are_found():
    a = matrices(4, 3)
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    for function in lambda y: linalg.svdvals(y).sum(), lambda y: linalg.matrix_norm(y, "nuc"):
        y = (x := tensor(a, requires_grad=True)).clone()
        total = function(y)
        y.relu_()
        total.backward()
        assert_near(x.grad, u @ vh)


@slow
def test_equal_values_and_singular_matrices_have_gradients():
    for function, a, expected in (
        (lambda a: linalg.eigvalsh(a).sum(), np.eye(3), np.eye(3)),
        (lambda a: linalg.svdvals(a).sum(), np.eye(3), np.eye(3)),
        (linalg.det, np.array([[1.0, 2], [2, 4]]), np.array([[4, -2], [-2, 1]])),
    ):
        function(x := tensor(a, requires_grad=True)).backward()
        assert_near(x.grad, expected)


@slow
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("function", "last", "message"),
    [
        (linalg.inv, 1.0, "inv: .*singular.* 2"),
        (linalg.cholesky, 0.5, "cholesky: .*not positive-definite.* 2"),
        (linalg.svdvals, np.nan, "svdvals: .*finite"),
    ],
)
def test_a_matrix_with_no_answer_raises(function, last, message, traced):
    with pytest.raises(linalg.LinAlgError, match=message):
        (flow.nn.Graph.trace(lambda a: function(a)) if traced else function)(tensor([[1, 1], [1, last]]))


@slow
def test_the_ex_forms_report_in_place_of_raising():
    a = tensor([[[2.0, 1], [1, 1]], [[1, 1], [1, 1]]])
    assert linalg.inv_ex(a).info.tolist() == linalg.cholesky_ex(a).info.tolist() == [0, 2]


@slow
def test_autocast_gives_float32():
    with flow.autocast("cpu"):
        assert linalg.solve(flow.eye(2).bfloat16(), flow.ones(2)).dtype is flow.float32


@slow
def test_qr_takes_columns_of_any_sizes():
    a, sizes = np.random.default_rng(0).normal(size=(4, 3)), np.array([1e-200, 1, 1e200])
    (q, r), expected = linalg.qr(tensor(a * sizes)), np.linalg.qr(a)
    assert_near(q, expected[0])
    assert_near(r / tensor(sizes), expected[1])


@slow
@pytest.mark.parametrize("shape", [(2, 5, 4, 2), (1, 16, 16, 16), (2, 150, 90, 70), (1, 9, 4, 0)])
def test_householder_product_is_the_same_with_a_history(shape, device):
    stack, rows, columns, count = shape
    a, tau = flow.randn(stack, rows, columns, dtype=flow.float64) / 9, flow.rand(stack, count, dtype=flow.float64)
    expected = linalg.householder_product(a.clone().requires_grad_(), tau).detach()
    assert (linalg.householder_product(a.to(device), tau.to(device)).cpu() - expected).abs().max() < 1e-12


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(flow.float32, 1e-5), (flow.bfloat16, 1e-2)])
def test_cdist_by_product_is_as_by_differences(dtype, tolerance):
    a, b = ((flow.randn(shape) + 3).to(dtype).requires_grad_() for shape in ((2, 1, 70, 33), (3, 45, 33)))
    found = []
    for mode in "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist":
        distances = flow.cdist(a, b, compute_mode=mode)
        found.append([distances, *flow.autograd.grad(distances.sum(), (a, b))])
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).abs().max() <= tolerance * exact.abs().max()


@slow
@pytest.mark.parametrize("size", [2, 70])
@pytest.mark.parametrize("place", [(1, 0), (0, 1)])
def test_a_zero_pivot_hides_no_nan(size, place):
    a = flow.eye(size)
    a[0, 0], a[place] = 0, float("nan")
    assert linalg.det(a).isnan() and linalg.slogdet(a).logabsdet.isnan()
