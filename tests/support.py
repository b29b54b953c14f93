"""Helpers that tests in several folders share."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import minitensor as flow
from minitensor.base import mode
from minitensor.vm import runtime

ROOT = Path(__file__).parent.parent


def to_array(value):
    return np.array(value.detach().clone().numpy(force=True) if isinstance(value, flow.Tensor) else value)


def assert_same(actual, expected):
    """Equal in shape and in every value, with NaN equal to NaN."""
    actual, expected = to_array(actual), to_array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    actual, expected = to_array(actual), to_array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def start_python(code, *arguments, env=None, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, timeout=300):
    """Wait for a process to succeed, and return its standard output and standard error."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def run_python(code, *arguments, **options):
    """Run code in a new interpreter, and return what it prints."""
    return finish(start_python(code, *arguments, **options))[0]


def memory_of(device):
    """`flow.cpu` or `flow.cuda`."""
    return flow.cuda if device.type == "cuda" else flow.cpu


def bits(tensors):
    """Something to compare with ==, which tells apart any two tensors that differ."""
    return [(x.dtype, x.shape, to_array(x.float() if x.dtype is flow.bfloat16 else x).tobytes()) for x in tensors]


def calls_of(function):
    """The names of the ops that a function applies."""
    names = []
    with mode.using(observer=lambda op, *_: names.append(op.name)):
        function()
    return names


@contextlib.contextmanager
def budgeted(size, devices=("cpu",)):
    """Plain devices under a budget, which ends with the block. No tensor that is made there may outlive it."""
    before = runtime.budgets
    flow.remat.set_budget(size, devices)
    flow.remat.reset_stats()
    try:
        yield
    finally:
        runtime.set_budgets(before)
