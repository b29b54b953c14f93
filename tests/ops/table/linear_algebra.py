"""Solvers and decompositions. PyTorch has none in half precision, so only its own samples hold these to it."""

import math

import numpy as np

from tests.ops.table.row import FLOATS, NUMBERS, Input, N, Refusal, Row, ones, tensor

SQUARE, TALL, WIDE, SIDES = (Input((N, *shape), -1, 1) for shape in ((4, 4), (4, 3), (3, 4), (4, 2)))
DIAGONAL = np.diag([4, 7, 10, 13])


def overlaid(x, pattern):
    """With large elements where the pattern has them, so that it is far from singular. No element is rounded."""
    pattern = pattern[: x.shape[-2], : x.shape[-1]]
    if isinstance(x, np.ndarray):
        return np.where(pattern == 0, x, pattern)
    return x.where(x.new_tensor(pattern == 0).bool(), x.new_tensor(pattern))


def regular(x):
    """Its rows have to be exchanged."""
    return overlaid(x, DIAGONAL[[2, 0, 1, 3]])


def definite(x):
    lower = np.tri(4, dtype=bool)
    mirrored = np.where(lower, x, x.mT) if isinstance(x, np.ndarray) else x.where(x.new_tensor(lower).bool(), x.mT)
    return overlaid(mirrored, DIAGONAL)


def triangle(x):
    return (np.tril if isinstance(x, np.ndarray) else type(x).tril)(overlaid(x, DIAGONAL))


def row(name, reference, prepare=regular, inputs=(SQUARE,), results=1, call=None, dtypes=FLOATS, **keywords):
    def run(f, x, *rest):
        function = (lambda *given: call(f, *given)) if call else getattr(f.linalg, name.split()[0])
        return function(prepare(x), *rest, **keywords)

    def expected(x, *rest):
        return reference(prepare(x), *rest)

    return Row(name, run, expected, inputs, dtypes, lambda dtype: [dtype] * results, peer=False, slow=True)


def signs(vectors):
    return np.sign(np.take_along_axis(vectors, abs(vectors).argmax(-2, keepdims=True), -2))


def eigh(a):
    values, vectors = np.linalg.eigh(a)
    return values, vectors * signs(vectors)


def svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    turned = signs(u if a.shape[-2] < a.shape[-1] else vh.mT)
    return u * turned, s, vh * turned.mT


def lu(a):
    """The pivots are the large elements of `regular`."""
    order, count = [1, 2, 0, 3][: a.shape[-2]], min(a.shape[-2:])
    upper, lower = a[:, order], np.zeros((*a.shape[:-1], count)) + np.eye(a.shape[-2], count)
    for at in range(count):
        lower[:, at + 1 :, at] = upper[:, at + 1 :, at] / upper[:, at, at, None]
        upper[:, at + 1 :] -= lower[:, at + 1 :, at, None] * upper[:, at, None]
    return lower, np.triu(upper[:, :count])


def reflections(a, tau):
    product = np.eye(4)
    for at, v in enumerate(np.moveaxis(np.tril(a, -1) + np.eye(4, 3), -1, 0)):
        product = product @ (np.eye(4) - tau[:, at, None, None] * v[:, :, None] * v[:, None])
    return product[..., :3]


def exponential(a):
    return sum(np.linalg.matrix_power(a, k) / math.factorial(k) for k in range(40))


def distances(p):
    return lambda a, b: np.linalg.vector_norm(a[:, :, None] - b[:, None], ord=p, axis=-1)


def cdist(name, p, *mode):
    inputs = TALL, Input((1, 5, 3), 1, 4)
    return row(name, distances(p), lambda x: x, inputs, call=lambda f, a, b: f.cdist(a, b, p, *mode))


def lu_solve(f, a, b):
    return f.linalg.lu_solve(*f.linalg.lu_factor(a.double() if a.is_floating_point() else a), b.double()).to(b.dtype)


ROWS = [
    row("solve_triangular", np.linalg.solve, triangle, (SQUARE, SIDES), upper=False),
    row(
        "solve_triangular right",
        lambda a, b: b @ np.linalg.inv(np.triu(a, 1) + np.eye(4)),
        lambda x: x,
        (SQUARE, WIDE),
        upper=True,
        left=False,
        unitriangular=True,
    ),
    *(row(f"qr {name}", np.linalg.qr, inputs=(x,), results=2) for name, x in (("tall", TALL), ("wide", WIDE))),
    row("householder_product", reflections, lambda x: x, (TALL, Input((N, 3), 0, 1))),
    row("cholesky", np.linalg.cholesky, definite),
    row(
        "cholesky_solve",
        lambda a, b: np.linalg.solve(a @ a.mT, b),
        triangle,
        (SQUARE, SIDES),
        call=lambda f, a, b: f.cholesky_solve(b, a),
    ),
    row("cholesky_inverse", lambda a: np.linalg.inv(a @ a.mT), triangle, call=lambda f, a: f.cholesky_inverse(a)),
    *(
        row(f"lu {name}", lu, inputs=(x,), results=2, call=lambda f, a: f.linalg.lu(a)[1:])
        for name, x in (("tall", TALL), ("wide", WIDE))
    ),
    row("lu_factor and-solve", np.linalg.solve, inputs=(SQUARE, SIDES), call=lu_solve),
    row("solve", np.linalg.solve, inputs=(SQUARE, SIDES)),
    row("solve right", lambda a, b: b @ np.linalg.inv(a), inputs=(SQUARE, WIDE), left=False),
    row("inv", np.linalg.inv),
    row("det", np.linalg.det, lambda x: x),
    row("slogdet", lambda a: np.linalg.slogdet(a)[::-1], results=2, call=lambda f, a: f.linalg.slogdet(a)[::-1]),
    row("eigh", eigh, definite, results=2),
    *(
        row(f"svd {name}", svd, inputs=(x,), results=3, full_matrices=False)
        for name, x in (("tall", TALL), ("wide", WIDE))
    ),
    row("svdvals", np.linalg.svdvals, inputs=(WIDE,)),
    row("pinv", np.linalg.pinv, inputs=(TALL,)),
    row("matrix_norm nuclear", lambda a: np.linalg.matrix_norm(a, ord="nuc"), ord="nuc"),
    row("matrix_exp", exponential, lambda x: x),
    row("matrix_power", lambda a: a @ a, lambda x: x, dtypes=NUMBERS, n=2),
    cdist("cdist", 2),
    cdist("cdist by-product", 2, "use_mm_for_euclid_dist"),
    cdist("cdist order-3", 3),
]

REFUSALS = [
    Refusal(lambda f: f.linalg.inv(ones(2, 3)), RuntimeError, r"inv: .*square.*\[2, 3\]"),
    Refusal(lambda f: f.linalg.solve(ones(2, 2), ones(3, 1)), RuntimeError, r"solve: .*\[2, 2\].*\[3, 1\]"),
    Refusal(lambda f: f.linalg.solve(ones(2, 2), ones(2, dtype="float64")), RuntimeError, "solve: .*float32.*float64"),
    Refusal(lambda f: f.linalg.eigh(ones(2, 2), "X"), RuntimeError, "eigh: .*'X'"),
    Refusal(lambda f: f.linalg.svd(ones(2, 2), driver="gesvd"), NotImplementedError, "svd: .*gesvd"),
    Refusal(lambda f: f.linalg.lu(ones(2, 2), pivot=False), NotImplementedError, "lu: pivot"),
    Refusal(lambda f: f.linalg.lu_solve(ones(2, 2), tensor([1, 2]), ones(2, 1)), RuntimeError, "lu_solve: .*int64"),
    Refusal(lambda f: f.cdist(ones(2, 2), ones(2, 3)), RuntimeError, r"cdist: .*\[2, 2\].*\[2, 3\]"),
]
