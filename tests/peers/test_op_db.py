"""PyTorch's own operator samples, on every op of `op_db` whose name we offer. Run with `-s` to see the figures."""

import re
from collections import Counter
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which op_db imports

from tests.peers.known_differences import KNOWN, UNPREDICTABLE  # noqa: E402
from tests.peers.samples import WRAPPERS, Unusable, counterpart, difference, difference_with_out  # noqa: E402

pytestmark = pytest.mark.slow

LEAST_OPS, LEAST_SHARE = 450, 0.99


class Outcome(NamedTuple):
    op: str
    sample: str
    difference: str | None
    compares_values: bool


def offered():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return [entry for entry in op_db if counterpart(entry)]


def outcomes_of(entry):
    for dtype in (torch.float32, torch.int64, torch.bool):
        if entry.supports_dtype(dtype, "cpu"):
            torch.manual_seed(0)
            differentiable = dtype.is_floating_point and entry.supports_autograd
            for sample in entry.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False):
                values = not (UNPREDICTABLE.fullmatch(entry.name) or sample.kwargs.get("dropout_p"))
                try:
                    found = difference(entry, sample, values)
                except Unusable:
                    continue
                yield Outcome(entry.name, f"{dtype} {sample.summary()}" if found else "", found, values)


def is_known(outcome):
    return any(re.fullmatch(ops, outcome.op) and re.search(sign, outcome.difference) for ops, sign, _ in KNOWN)


@pytest.fixture(scope="module")
def outcomes():
    return [outcome for entry in offered() for outcome in outcomes_of(entry)]


def test_every_difference_is_a_known_one(outcomes):
    unknown = [outcome for outcome in outcomes if outcome.difference and not is_known(outcome)]
    examples = {outcome.op: f"{outcome.op}: {outcome.difference}\n    {outcome.sample}" for outcome in unknown}
    assert not unknown, "\n".join([str(Counter(outcome.op for outcome in unknown)), *examples.values()])


def test_enough_ops_and_samples_match(outcomes):
    """Samples whose values cannot be compared do not count."""
    compared = [outcome for outcome in outcomes if outcome.compares_values]
    ops, matches = {outcome.op for outcome in compared}, sum(not outcome.difference for outcome in compared)
    print(f"\n{len(ops)} distinct ops; {matches} of {len(compared)} samples match ({matches / len(compared):.2%})")
    assert len(ops) >= LEAST_OPS
    assert matches >= LEAST_SHARE * len(compared)


def test_out_is_taken_wherever_pytorch_takes_it():
    found = {}
    for entry in offered():
        # The first gives no tensor, and the samples of the others are for their methods.
        is_plain = (
            entry.name not in ("equal", "polygamma", "where") and (entry.name, entry.variant_test_name) not in WRAPPERS
        )
        if entry.supports_out and is_plain and not entry.name.startswith("nn.functional"):
            dtype = torch.float32 if entry.supports_dtype(torch.float32, "cpu") else torch.int64
            found[entry.name] = difference_with_out(entry, next(iter(entry.sample_inputs("cpu", dtype))))
    assert len(found) > 200
    assert {name: line for name, line in found.items() if line} == {}
