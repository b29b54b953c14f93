"""The meta device and the default device, beside PyTorch's."""

import importlib

import numpy as np
import pytest

import minitensor as flow

torch = pytest.importorskip("torch")

MADE = [
    "f.zeros(2, 3)", "f.empty((2, 3), dtype=f.float64)", "f.full((2,), 1)", "f.arange(3)", "f.linspace(0, 1, 3)",
    "f.eye(2)", "f.rand(2)", "f.randn(2, requires_grad=True)", "f.randint(3, (2,))", "f.randperm(3)", "f.tensor(1.5)",
    "f.tensor([True])", "f.tensor(x)", "f.as_tensor(x)", "f.as_tensor(np.ones(2))", "f.empty_strided((2,), (2,))",
    "f.ones(0)", "f.ones(2, device='cpu')", "f.zeros_like(x)", "f.rand_like(x).shape", "x.new_ones(2)",
    "x.new_tensor([1])", "f.from_numpy(np.ones(2))", "f.Tensor([1.0])", "f.LongTensor([1])", "x[[1, 0]]",
    "f.nn.Linear(2, 3).weight", "f.nn.Parameter().is_meta", "f.get_default_device()", "f.get_rng_state().device",
    "f.ones(1).type()[5:], isinstance(f.ones(1), f.FloatTensor)", "f.nn.init.trunc_normal_(f.empty(2, 3))",
    "f.ones(2).repeat_interleave(f.tensor([1, 2]), output_size=3)",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("expression", MADE)
def test_what_follows_the_default_device(expression):
    # PyTorch lists its factories once, which may have been while transformers had a patch on `linspace`.
    importlib.import_module("torch.utils._device")._device_constructors.cache_clear()

    def shown(f):
        x = f.ones(2)
        with f.device("meta"):
            made = eval(expression, {"f": f, "x": x, "np": np})
        return "".join(repr(made).replace(f.__name__, "").split())

    assert shown(flow) == shown(torch)
