import math

import pytest

import minitensor as flow

CASES = [
    (lambda: flow.tensor(3), "tensor(3)"),
    (lambda: flow.tensor([1.0, -20.0]), "tensor([  1., -20.])"),
    (lambda: flow.tensor([0.5, math.nan, 0]), "tensor([0.5000,    nan, 0.0000])"),
    (lambda: flow.tensor([1, math.inf]), "tensor([1., inf])"),
    (lambda: flow.tensor([1e-6, 1]), "tensor([1.0000e-06, 1.0000e+00])"),
    (lambda: flow.tensor([True, False]), "tensor([ True, False])"),
    (lambda: flow.tensor([1], dtype=flow.uint8), "tensor([1], dtype=minitensor.uint8)"),
    (lambda: flow.tensor([1 + 2j, -20 - 0.5j]), "tensor([  1.+2.0000j, -20.-0.5000j])"),
    (lambda: flow.tensor(1j, dtype=flow.complex32), "tensor(0.+1.j, dtype=minitensor.complex32)"),
    (lambda: flow.empty(2, dtype=flow.float8_e5m2), "tensor(..., dtype=minitensor.float8_e5m2)"),
    (lambda: flow.zeros(0, 3), "tensor([], size=(0, 3))"),
    (lambda: flow.arange(4).view(2, 2).T, "tensor([[0, 2],\n        [1, 3]])"),
    (lambda: flow.arange(2).view(2, 1, 1), "tensor([[[0]],\n\n        [[1]]])"),
    (lambda: flow.arange(2000), "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])"),
    (lambda: flow.ones(1).expand(2**40), "tensor([1., 1., 1.,  ..., 1., 1., 1.])"),
    (lambda: flow.ones([1] * 64), f"tensor({'[' * 64}1.{']' * 64})"),
    (lambda: flow.ones(1, requires_grad=True), "tensor([1.], requires_grad=True)"),
    (lambda: flow.ones(1, requires_grad=True) * 2, "tensor([2.], grad_fn=<MulBackward>)"),
    (lambda: flow.ones(16, requires_grad=True), f"tensor([{', '.join(['1.'] * 16)}],\n       requires_grad=True)"),
]


@pytest.mark.parametrize(("make", "text"), CASES, ids=range(len(CASES)))
def test_printed_text(make, text):
    x = make()
    assert repr(x) == str(x) == text


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"precision": 1}, "tensor([0.0, 0.5, 1.0, 1.5, 2.0])"),
        ({"profile": "short", "threshold": 4}, "tensor([0.00, 0.50,  ..., 1.50, 2.00])"),
        ({"precision": 0, "sci_mode": True}, "tensor([0e+00, 5e-01, 1e+00, 2e+00, 2e+00])"),
        ({"linewidth": 32}, "tensor([0.0000, 0.5000, 1.0000,\n        1.5000, 2.0000])"),
    ],
)
def test_options(options, text):
    x = flow.arange(5) / 2
    usual = str(x)
    try:
        flow.set_printoptions(**options)
        assert str(x) == text
    finally:
        flow.set_printoptions(profile="default")
    assert str(x) == usual


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match=r"profile.*'long'"):
        flow.set_printoptions(profile="long")
    with pytest.raises(ValueError, match=r"precision.*-1"):
        flow.set_printoptions(precision=-1)


def test_a_single_number_takes_a_format():
    loss = flow.tensor(1.25, requires_grad=True) * 2
    assert f"{loss} {loss:.2f} {flow.tensor([7]):03d} {flow.tensor([7])}" == "2.5 2.50 007 tensor([7])"
    with pytest.raises(TypeError, match=r"'\.2f'.*\[2\]"):
        format(flow.ones(2), ".2f")
