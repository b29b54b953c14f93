"""The same lines under both libraries."""

import inspect

import pytest

import minitensor as flow

torch = pytest.importorskip("torch")

LINES = [
    "t.tensor([0.1]).dtype, t.zeros(1).dtype, t.Tensor([1]).dtype, t.linspace(0, 1, 2).dtype, t.finfo().bits",
    "(t.arange(2) / 2).dtype, (t.arange(2) + 0.5).dtype, t.arange(2).sqrt().dtype, (t.ones(1).half() * 0.5).dtype",
    "t.ones(1).type(), t.ByteTensor([1]).type(), t.ones(1).type(t.IntTensor).dtype, t.ones(1).get_device()",
    "t.LongTensor(2, 3).shape, t.FloatTensor(t.Size([2])).shape, t.DoubleTensor([2, 3]).tolist(), t.iinfo(t.int8)",
    "t.ones(2, 3).t().clone(memory_format=t.contiguous_format).stride()",
    "t.ones_like(t.ones(2, 3).t(), memory_format=t.preserve_format).stride()",
    "t.ones(2, 3, 4, 5).permute(0, 3, 1, 2).is_contiguous(memory_format=t.channels_last)",
    "t.no_grad()(t.inference_mode(False)(t.is_grad_enabled))(), t.inference_mode(t.is_grad_enabled)()",
]


@pytest.mark.parametrize("default", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("line", LINES)
def test_a_line_gives_the_same(line, default):
    def result(library):
        library.set_default_dtype(getattr(library, default))
        try:
            return repr(eval(line, {"t": library})).replace("minitensor", "torch")
        finally:
            library.set_default_dtype(library.float32)

    assert result(flow) == result(torch)


def test_our_functions_are_methods_wherever_pytorchs_are():
    functions = [name for name in flow.__all__ if inspect.isfunction(getattr(flow, name))]
    assert [name for name in functions if hasattr(torch.Tensor, name) and not hasattr(flow.Tensor, name)] == []
