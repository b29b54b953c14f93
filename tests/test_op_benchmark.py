"""The benchmark of ops leaves none out."""

from benchmarks.ops.cases import INTERNAL, cases, op_of
from tests.ops.table import ROWS


def test_every_op_has_a_large_case_unless_it_is_a_view():
    wanted = {op_of(row) for row in ROWS if row.name not in INTERNAL and not row.view}
    assert wanted <= set(map(op_of, cases("large")))


def test_cases_have_distinct_names():
    names = [row.name for row in cases("large")]
    assert sorted(names) == sorted(set(names))
