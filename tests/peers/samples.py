"""Runs one of PyTorch's own operator samples under both libraries, and says how the outcomes differ."""

import copy
import dataclasses
import functools
import re
import warnings

import numpy as np
import torch

import minitensor as flow

TOLERANCE = {"float32": 1e-4, "float64": 1e-7, "float16": 2e-3, "bfloat16": 2e-2}  # absolute: a tenth of it
TOLERANCE |= {"complex64": TOLERANCE["float32"], "complex128": TOLERANCE["float64"]}


def _at(root, path):
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


# What the entries of these names and variants do around their op.
WRAPPERS = {
    ("linalg.lstsq", "grad_oriented"): lambda a, b, driver: flow.linalg.lstsq(a, b, driver=driver)[:2],
    ("linalg.pinv", "singular"): lambda a, b: flow.linalg.pinv(a @ b.mT),
    ("nn.functional.embedding_bag", ""): lambda w, index, **options: flow.nn.functional.embedding_bag(
        index, w, **options
    ),
    ("pca_lowrank", ""): lambda a, b, **options: flow.pca_lowrank(a @ b.mT, **options),
    ("svd_lowrank", ""): lambda a, b, **options: flow.svd_lowrank(a @ b.mT, **options),
    ("special.polygamma", "special_polygamma_n_0"): lambda x, n: flow.special.polygamma(n, x),
}


def _settled(entry, sample, results):
    """What is compared of the results."""
    if entry.name in ("svd", "linalg.svd", "linalg.eigh"):  # the signs of their vectors are open
        return sample.output_process_fn_grad(results)
    if entry.name in ("linalg.slogdet", "linalg.lstsq"):  # PyTorch gives a history to results with no gradient
        constant = (0,) if entry.name == "linalg.slogdet" else (2, 3) if results[1].numel() else (1, 2, 3)
        return [y.detach() if place in constant else y for place, y in enumerate(results)]
    return results


def counterpart(entry):
    """Our function for an entry of `op_db`, or None. An entry that wraps its op takes a method's order of arguments."""
    if wrapper := WRAPPERS.get((entry.name, entry.variant_test_name)):
        return wrapper
    if entry.name == "einsum":
        return lambda operands, equation: flow.einsum(equation, operands)
    if entry.name == "nn.functional.embedding" and _at(flow, entry.name):
        return lambda weight, index, **options: flow.nn.functional.embedding(index, weight, **options)
    function, member = _at(flow, entry.name), getattr(flow.Tensor, entry.name, None)
    if entry.variant_test_name == "in_place" or not (function or member):
        return getattr(flow.Tensor, f"{entry.name}_", None)
    if isinstance(member, property):
        return member.fget
    choices = (function, member) if entry.op is _at(torch, entry.name) else (member, function)
    return next(filter(callable, choices), None)


def _name(dtype):
    return str(dtype).partition(".")[2]


def _array(x):
    x = x.cfloat() if _name(x.dtype) == "complex32" else x
    x = x.detach().float() if _name(x.dtype) == "bfloat16" else x.detach()
    return np.array(x.numpy(force=True) if isinstance(x, torch.Tensor) else x.numpy())


def _mapped(convert, value):
    if isinstance(value, dict):
        return {key: _mapped(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(convert, item) for item in value)
    return convert(value)


def _leaves(value):
    found = []
    _mapped(found.append, value)
    return found


def _ours(value):
    if isinstance(value, torch.Tensor):
        made = flow.tensor(_array(value)).to(_ours(value.dtype))
        if not value.is_contiguous() and 0 not in value.stride():
            made = flow.empty_strided(tuple(value.shape), value.stride(), dtype=made.dtype).copy_(made)
        return made.requires_grad_(value.requires_grad)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return getattr(flow, _name(value))
    if isinstance(value, torch.nn.PairwiseDistance):
        return flow.nn.PairwiseDistance(value.norm, value.eps, value.keepdim)
    if isinstance(value, torch.nn.LinearCrossEntropyOptions):
        return flow.nn.LinearCrossEntropyOptions(*map(_ours, dataclasses.astuple(value)))
    return str(value) if isinstance(value, torch.device) else value


def _theirs(value):
    """A leaf of its own, as ours is, where a sample may hold one tensor twice."""
    return value.detach().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value


def _compare(kind, ours, theirs, values=True):
    ours, theirs = _leaves(ours), _leaves(theirs)
    assert len(ours) == len(theirs), f"{kind}: {len(ours)} results, not {len(theirs)}"
    for place, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        what = f"{kind} {place}"
        if not isinstance(y, torch.Tensor):
            assert x == y or str(x) == str(y).replace("torch", "minitensor"), f"{what}: {x}, not {y}"
            continue
        assert _name(x.dtype) == _name(y.dtype), f"dtype of {what}: {x.dtype}, not {y.dtype}"
        assert tuple(x.shape) == tuple(y.shape), f"shape of {what}: {x.shape}, not {y.shape}"
        if values:
            a, b, tolerance = _array(x), _array(y), TOLERANCE.get(_name(y.dtype))
            agree = np.isclose(a, b, tolerance, tolerance / 10, equal_nan=True) if tolerance else a == b
            assert agree.all(), f"{what}: {a[~agree][:3]}, not {b[~agree][:3]}"


def _gradients(library, results, arguments, chosen):
    inputs = [x for x in _leaves(arguments) if isinstance(x, library.Tensor) and x.requires_grad]
    outputs, rng = [_leaves(results)[place] for place in chosen], np.random.default_rng(0)
    assert all(y.requires_grad for y in outputs), "gradient: a result has none"
    seeds = [library.tensor(np.array(rng.uniform(-1, 1, tuple(y.shape)))).to(y.dtype) for y in outputs]
    found = library.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return [library.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)]


class Unusable(Exception):
    """PyTorch itself refuses the sample."""


def difference(entry, sample, values=True):
    """None if we match PyTorch on a sample, and otherwise a line that says how we do not."""
    given = (sample.input, *sample.args), sample.kwargs
    function = counterpart(entry)
    writes = re.search("[a-z]_$", getattr(function, "__name__", ""))
    with warnings.catch_warnings(action="ignore"):
        try:
            theirs = _mapped(_theirs, copy.deepcopy(_mapped(_theirs, given)))  # an op may write to its arguments
            expected = _settled(entry, sample, entry.op(*theirs[0], **theirs[1]))
            chosen = [place for place, y in enumerate(_leaves(expected)) if values and getattr(y, "requires_grad", 0)]
            slopes = chosen and _gradients(torch, expected, theirs, chosen)
        except RuntimeError as error:
            raise Unusable from error
        try:
            ours = _mapped(_ours, given)
            (first, *others), keywords = ours
            first = first.clone() if writes else first  # a leaf cannot be written
            actual = _settled(entry, sample, function(first, *others, **keywords))
            _compare("value", actual, expected, values)
            if chosen:
                _compare("gradient", _gradients(flow, actual, ours, chosen), slopes)
        except Exception as error:
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            return kind + str(error).partition("\n")[0]
    return None


def difference_with_out(entry, sample):
    """None if `out=` gets just what a call without it returns."""
    function, ((first, *others), keywords) = (
        counterpart(entry),
        _mapped(_ours, ((sample.input, *sample.args), sample.kwargs)),
    )
    flow.manual_seed(0)
    expected = function(first, *others, **keywords)
    out = _mapped(lambda y: y.new_empty(0), expected)
    flow.manual_seed(0)
    try:
        function(first, *others, **keywords, out=out)
    except (TypeError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    for x, y in zip(_leaves(out), _leaves(expected), strict=True):
        if x.shape != y.shape or not ("empty" in entry.name or x.allclose(y, 0, 0, equal_nan=True)):
            return f"{x}, not {y}"
    return None
