"""The steps of matrix decompositions that cannot be products. Each is a routine for a `Team`.

They are in float64, unless they say otherwise. Columns are worked on as the rows of a transposed copy.
"""

from minitensor_kernels import emit
from minitensor_kernels.emit import Value
from minitensor_kernels.teams import Columns, Matrix, Team

# These are for matrices that were scaled to have elements near 1.
_NO_SQUARE = 1e-290  # a sum of squares below this may have lost digits, and is far too small to matter
_NEGLIGIBLE = 2.0**-70
_EPSILON = 2.0**-53
_MOST_SWEEPS = 60  # for each eigenvalue. Two are usual


def _size(x: Value) -> Value:
    return x.code.intrinsic("fabs", x)


def _root(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def _swap(x: Matrix, first: tuple[Value | int, Columns | Value], second: tuple[Value | int, Columns | Value]) -> None:
    x[first], x[second] = x[second], x[first]


def substitute(team: Team, x: Matrix, lower: Matrix, unit: bool) -> None:
    """Overwrite x with the solution of a lower-triangular system, in x's dtype."""
    code = team.code

    @team.each(0, x.columns)
    def _(at: Columns) -> None:
        with code.loop(0, x.rows) as row:
            rest = code.variable(x[row, at])
            with code.loop(0, row) as above:
                rest.value = team.multiply_add(-lower[row, above].to(x.dtype), x[above, at], rest.value)
            x[row, at] = rest.value if unit else rest.value / lower[row, row].to(x.dtype)


def cholesky(team: Team, upper: Matrix) -> None:
    """Overwrite the leading rows of a symmetric matrix with those of its upper factor."""
    code = team.code
    with code.loop(0, upper.rows) as row:

        @team.each(row, upper.columns)
        def _(at: Columns) -> None:
            rest = code.variable(upper[row, at])
            with code.loop(0, row) as above:
                rest.value = team.multiply_add(-upper[above, row], upper[above, at], rest.value)
            upper[row, at] = rest.value

        head = _root(upper[row, row])

        @team.each(row, upper.columns)
        def _(at: Columns) -> None:
            upper[row, at] = emit.select(at.numbers == row, head, upper[row, at] / head)


def eliminate(team: Team, columns: Matrix, pivots: Matrix) -> None:
    """Leave U on and above the diagonal and L below it, and note the row that each row was swapped with."""
    code = team.code
    with code.loop(0, columns.rows) as step:
        pivot = team.place_of_greatest(step, columns.columns, lambda at: _size(columns[step, at]))
        with team.alone():
            pivots[0, step] = pivot
            with code.loop(0, columns.rows) as column:
                _swap(columns, (column, step), (column, pivot))
        with code.when((head := columns[step, step]) != 0):

            @team.each(step + 1, columns.columns)
            def _(at: Columns) -> None:
                columns[step, at] = factor = columns[step, at] / head
                with code.loop(step + 1, columns.rows) as later:
                    # A fused multiply-add would keep the factor's rounding error, and hide that a matrix is singular.
                    columns[later, at] -= columns[later, step] * factor


def exchange(team: Team, x: Matrix, pivots: Matrix) -> None:
    """Swap each row in turn with the one that its pivot names, in any dtype."""

    @team.each(0, x.columns)
    def _(at: Columns) -> None:
        with team.code.loop(0, pivots.columns) as row:
            _swap(x, (row, at), (pivots[0, row], at))


def _make_reflection(team: Team, x: Matrix, row: Value, first: Value) -> tuple[Value, Value]:
    """Overwrite a row, from `first` on, with the v of the `I - scale * v @ v.T` that leaves only that element of it.

    Gives what is left, and the scale. As in LAPACK, v starts with 1, and a row that is done already has a scale of 0.
    """
    head, squares = x[row, first], team.total(first + 1, x.columns, lambda at: x[row, at] * x[row, at])
    is_done = squares < _NO_SQUARE
    length = emit.select(is_done, head, -team.code.intrinsic("copysign", _root(head * head + squares), head))
    factor = emit.select(is_done, 0, 1 / (head - length))

    @team.each(first, x.columns)
    def _(at: Columns) -> None:
        x[row, at] = emit.select(at.numbers == first, 1, x[row, at] * factor)

    return length, emit.select(is_done, 0, 1 - head / length)


def reflect(team: Team, columns: Matrix, scales: Matrix) -> None:
    """Leave R on and above the diagonal, and below it each reflection's vector, less its leading 1."""
    code = team.code
    with code.loop(0, columns.rows) as step:
        length, scale = _make_reflection(team, columns, step, step)
        with code.loop(step + 1, columns.rows) as later:
            share = -scale * team.total(step, columns.columns, lambda at: columns[step, at] * columns[later, at])

            @team.each(step, columns.columns)
            def _(at: Columns) -> None:
                columns[later, at] = team.multiply_add(share, columns[step, at], columns[later, at])

        with team.alone():
            columns[step, step], scales[0, step] = length, scale


def tridiagonalize(team: Team, a: Matrix, scales: Matrix, spare: Matrix) -> None:
    """Reflect a symmetric matrix from both sides. Beside the diagonal, its rows are then as `reflect` leaves them."""
    code = team.code
    with code.loop(0, a.rows - 1) as step:
        first = step + 1
        length, scale = _make_reflection(team, a, step, first)

        @team.each(first, a.columns)
        def _(at: Columns) -> None:
            image = code.variable(code.value(0, a.dtype).splat(at.lanes))
            with code.loop(first, a.rows) as row:
                image.value = team.multiply_add(a[step, row], a[row, at], image.value)
            spare[0, at] = image.value * scale

        overlap = team.total(first, a.columns, lambda at: a[step, at] * spare[0, at]) * scale * 0.5

        @team.each(first, a.columns)
        def _(at: Columns) -> None:
            spare[0, at] = overlap * a[step, at] - spare[0, at]

        @team.each(first, a.columns)
        def _(at: Columns) -> None:
            v, w = a[step, at], spare[0, at]
            with code.loop(first, a.rows) as row:
                a[row, at] = team.multiply_add(a[step, row], w, team.multiply_add(spare[0, row], v, a[row, at]))

        with team.alone():
            a[step, first], scales[0, step] = length, scale


DIAGONAL, BESIDE, _COSINES, _SINES = range(LINES := 4)  # the rows of the `lines` of `diagonalize`


def _chase(team: Team, lines: Matrix, first: Value, last: Value) -> None:
    """One QR step with Wilkinson's shift: plane rotations that chase a bulge down from `first` to `last`."""
    code = team.code
    corner, half_gap = lines[BESIDE, last - 1], (lines[DIAGONAL, last - 1] - lines[DIAGONAL, last]) * 0.5
    reach = half_gap + code.intrinsic("copysign", _root(half_gap * half_gap + corner * corner), half_gap)
    head, beside = code.variable(lines[DIAGONAL, first]), code.variable(lines[BESIDE, first])
    lead = code.variable(head.value - lines[DIAGONAL, last] + corner * corner / reach)
    bulge = code.variable(beside.value)
    with code.loop(first, last) as at:
        squares = team.multiply_add(lead.value, lead.value, bulge.value * bulge.value)
        is_nothing = squares < _NO_SQUARE
        length = emit.select(is_nothing, lead.value, _root(squares))
        cos, sin = emit.select(is_nothing, 1, lead.value / length), emit.select(is_nothing, 0, bulge.value / length)
        with code.when(at > first):
            lines[BESIDE, at - 1] = length
        below, further = lines[DIAGONAL, at + 1], lines[BESIDE, at + 1]
        turn = team.multiply_add(below - head.value, sin, 2 * beside.value * cos)
        lines[DIAGONAL, at], lines[_COSINES, at], lines[_SINES, at] = head.value + sin * turn, cos, sin
        head.value, lead.value = below - sin * turn, team.multiply_add(cos, turn, -beside.value)
        beside.value, bulge.value = cos * further, sin * further
    lines[DIAGONAL, last], lines[BESIDE, last - 1] = head.value, lead.value


def diagonalize(team: Team, vectors: Matrix, lines: Matrix) -> None:
    """Leave a tridiagonal matrix's eigenvalues on its diagonal, and turn the rows of `vectors` as its rows were turned.

    Wilkinson's shift always converges. Should rounding ever stop it, the values that are left are NaN.
    """
    code = team.code

    def is_joined(row: Value) -> Value:
        """To the row before it."""
        joined = code.variable(row > 0)
        with code.when(joined.value):
            neighbours = _size(lines[DIAGONAL, row - 1]) + _size(lines[DIAGONAL, row])
            joined.value = _size(lines[BESIDE, row - 1]) > neighbours * _EPSILON + _NEGLIGIBLE
        return joined.value

    with code.loop(1, lines.columns) as done:
        last, sweeps = lines.columns - done, code.variable(0)
        with code.as_long_as(lambda: is_joined(last) & (sweeps.value < _MOST_SWEEPS)):
            sweeps.value += 1
            first = code.variable(last - 1)
            with code.as_long_as(lambda: is_joined(first.value)):
                first.value -= 1
            with team.alone():
                _chase(team, lines, first.value, last)

            @team.each(0, vectors.columns)
            def _(at: Columns) -> None:
                carried = code.variable(vectors[first.value, at])
                with code.loop(first.value, last) as row:
                    cos, sin, below = lines[_COSINES, row], lines[_SINES, row], vectors[row + 1, at]
                    vectors[row, at] = team.multiply_add(cos, carried.value, sin * below)
                    carried.value = team.multiply_add(-sin, carried.value, cos * below)
                vectors[last, at] = carried.value

        with code.when(is_joined(last)), team.alone():
            lines[DIAGONAL, last] = code.value(float("nan"), lines.dtype)


def sort_rows(team: Team, x: Matrix, keys: Matrix, descending: bool) -> None:
    """Sort the first row of `keys`, and the rows of x with it. Selection moves each row once."""
    with team.code.loop(0, keys.columns - 1) as row:
        best = team.place_of_greatest(row, keys.columns, lambda at: keys[0, at] if descending else -keys[0, at])
        with team.code.when(best != row):
            with team.alone():
                _swap(keys, (0, row), (0, best))
            team.each(0, x.columns)(lambda at: _swap(x, (row, at), (best, at)))
