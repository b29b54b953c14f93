"""The op table on the meta device: each result and gradient lies as it does on the CPU."""

import pytest

import minitensor as flow
from tests.ops.checks import LAYOUTS, contiguous, gradients, inputs_of, rows, with_gradients
from tests.ops.table import row as table_row


def needs_values(row):
    return not row.traces or row.name == "to cpu-and-back"


def layouts(row, device, monkeypatch, layout=contiguous, **sizes):
    monkeypatch.setattr(table_row, "DEVICE", device)
    tensors = with_gradients(row, inputs_of(row, layout=layout, **sizes))
    results = row.run(tensors)
    if row.has_gradient:
        seeds = [flow.ones_like(y) for y in results]
        results += gradients(results, [tensors[place] for place in row.variables], seeds)
    if row.in_place:
        results.append(row.in_place(*[x.detach().clone() for x in tensors]))
    assert {str(y.device) for y in results} == {device}
    return [(y.shape, y.stride(), y.storage_offset(), y.dtype, y.requires_grad) for y in results]


@rows(lambda row: not needs_values(row))
def test_shapes_strides_and_dtypes_are_those_of_the_cpu(row, monkeypatch):
    assert layouts(row, "meta", monkeypatch) == layouts(row, "cpu", monkeypatch)


@pytest.mark.slow
@rows(lambda row: not needs_values(row))
def test_so_are_those_from_other_layouts_and_under_autocast(row, monkeypatch):
    for layout in LAYOUTS:
        assert layouts(row, "meta", monkeypatch, layout) == layouts(row, "cpu", monkeypatch, layout)
    with flow.autocast("meta"), flow.autocast("cpu"):
        assert layouts(row, "meta", monkeypatch) == layouts(row, "cpu", monkeypatch)


@rows(lambda row: not needs_values(row))
def test_no_op_follows_the_default_device_for_tensors_of_its_own(row, monkeypatch):
    with flow.device("meta"):
        found = layouts(row, "cpu", monkeypatch)
    assert found == layouts(row, "cpu", monkeypatch)


@rows(needs_values)
def test_what_depends_on_values_is_refused(row, monkeypatch):
    with pytest.raises(NotImplementedError, match=r"meta tensor has no values.*shape depends on values"):
        layouts(row, "meta", monkeypatch)
