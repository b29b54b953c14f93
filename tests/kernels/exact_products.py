"""Products against the CPU. Small integers make each exact, in TF32 and half precision too."""

from hypothesis import strategies as st

import minitensor as flow
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor_kernels.expression import call, where
from tests.support import assert_same


def small_integers(*shape):
    return flow.randint(-1, 2, shape).float()


def assert_same_on_both(function, inputs, dtype):
    """The result, and the gradient of every input. The CPU computes in float32, and rounds once at the end."""
    results = []
    for device, kind in (("cpu", flow.float32), ("cuda", dtype)):
        leaves = [x.detach().to(device, kind).requires_grad_() for x in inputs]
        out = function(*leaves)
        seed = flow.randint(-1, 2, out.shape, generator=flow.Generator()).to(device, kind)
        results.append([x.cpu().to(dtype).float() for x in (out, *flow.autograd.grad(out, leaves, seed))])
    for actual, expected in zip(results[1], results[0], strict=True):
        assert_same(actual, expected)


@st.composite
def convolutions(draw, group_counts=(1, 1, 2, 3), widths=(1, 3, 8, 10)):
    groups = draw(st.sampled_from(group_counts))
    channels, filters = (groups * draw(st.sampled_from(widths)) for _ in range(2))
    size, stride, dilation = ([draw(st.integers(1, top)) for _ in range(2)] for top in (3, 3, 2))
    padding = [draw(st.integers(0, 2)) for _ in range(2)]
    spans = zip(size, dilation, padding, strict=True)
    image = [max((k - 1) * d - 2 * p, 0) + draw(st.integers(1, 6)) for k, d, p in spans]
    shapes = (draw(st.integers(0, 2)), channels, *image), (filters, channels // groups, *size), (filters,)
    return shapes, (stride, padding, dilation, groups)


def _finishing(plan, masked, wide, sums, moments, a, b, other, scale):
    """Two stores, one of them in place of the product, and two sums over what was stored."""
    plan.matmul(masked, a, b)
    kept = where(other > 0, masked, 0)
    plan.finish_product(
        masked,
        {masked: kept, wide: call("abs", masked) * scale + other},
        [masked.widen(), masked * wide],
        keep=False,
        finish=lambda total, moment: {sums.unsqueeze(0): total, moments.unsqueeze(0): moment},
    )


FINISHING = Op(
    "finishing_a_product",
    "a b other scale",
    lambda a, b, other, scale: (other.like(), other.like(other.shape, flow.float32), scale.like(), scale.like()),
    _finishing,
    outputs="masked wide sums moments",
)


def assert_finishes_as_the_cpu_does(columns):
    a, b, other = (small_integers(*shape).half() for shape in ((300, 72), (72, columns), (300, columns)))
    inputs = a, b, other, small_integers(columns)
    for actual, expected in zip(
        apply(FINISHING, tuple(x.cuda() for x in inputs)), apply(FINISHING, inputs), strict=True
    ):
        assert_same(actual.cpu(), expected)
