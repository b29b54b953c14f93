"""The steps of matrix decompositions that cannot be products. Each is a routine for a `Team`.

They are in float64, unless they say otherwise. Columns are worked on as the rows of a transposed copy.
"""

from minitensor_kernels import emit
from minitensor_kernels.emit import Value
from minitensor_kernels.teams import Columns, Matrix, Team

# These are for matrices that were scaled to have elements near 1.
_NO_SQUARE = 1e-290  # a sum of squares below this may have lost digits, and is far too small to matter
_NEGLIGIBLE = 2.0**-70
_EPSILON, _ROUGH_EPSILON = 2.0**-53, 2.0**-30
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
            with code.when(pivot != step), code.loop(0, columns.rows) as column:
                _swap(columns, (column, step), (column, pivot))
        head = emit.select(columns[step, step] == 0, 1, columns[step, step])  # zeros still pass a NaN on

        @team.each(step + 1, columns.columns)
        def _(at: Columns) -> None:
            columns[step, at] = factor = columns[step, at] / head
            # A vector's store reaches into the next short row, and loads from there would have to wait for it.
            second = emit.least(step + 1, columns.rows - 1)
            next_row, next_lead = code.variable(columns[second, at]), code.variable(columns[second, step])
            with code.loop(step + 1, columns.rows) as later:
                row, lead, ahead = next_row.value, next_lead.value, emit.least(later + 1, columns.rows - 1)
                next_row.value, next_lead.value = columns[ahead, at], columns[ahead, step]
                # A fused multiply-add would keep the factor's rounding error, and hide that a matrix is singular.
                columns[later, at] = row - lead * factor


def exchange(team: Team, x: Matrix, pivots: Matrix) -> None:
    """Swap each row in turn with the one that its pivot names, in any dtype."""

    @team.each(0, x.columns)
    def _(at: Columns) -> None:
        with team.code.loop(0, pivots.columns) as row, team.code.when(pivots[0, row] != row):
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


def unreflect(team: Team, rows: Matrix, vectors: Matrix, scales: Matrix) -> None:
    """Fill `rows` with the leading columns of the product of the reflections that `reflect` left."""
    code = team.code
    with code.loop(0, rows.rows) as row:

        @team.each(0, rows.columns)
        def _(at: Columns) -> None:
            rows[row, at] = (at.numbers == row).to(rows.dtype)

    with code.loop(0, scales.columns) as done:
        step = scales.columns - 1 - done

        def v(at: Columns) -> Value:
            return emit.select(
                at.numbers < step, 0, emit.select(at.numbers == step, 1, vectors[step, at].to(rows.dtype))
            )

        with code.loop(step, rows.rows) as row:
            share = -scales[0, step].to(rows.dtype) * team.total(
                code.value(0), rows.columns, lambda at: v(at) * rows[row, at]
            )

            @team.each(0, rows.columns)
            def _(at: Columns) -> None:
                rows[row, at] = team.multiply_add(share, v(at), rows[row, at])


_V, _W, _IMAGE = range(SPARE_LINES := 3)  # the rows of the `spare` of `tridiagonalize`
_LINE = 8  # elements in a cache line


def tridiagonalize(team: Team, a: Matrix, scales: Matrix, spare: Matrix) -> None:
    """Reflect a symmetric matrix from both sides. Beside the diagonal, its rows are then as `reflect` leaves them.

    A reflection adds `v @ w.T + w @ v.T`. That is put off, so that the same pass finds the next vector's image.
    """
    code = team.code

    def reflected(row: Value, at: Columns, v: Value, w: Value) -> Value:
        return team.multiply_add(spare[_V, row], w, team.multiply_add(spare[_W, row], v, a[row, at]))

    @team.each(0, a.columns)
    def _(at: Columns) -> None:
        spare[_V, at] = spare[_W, at] = code.value(0, a.dtype).splat(at.lanes)

    with code.loop(0, a.rows) as step:

        @team.each(step, a.columns)
        def _(at: Columns) -> None:
            a[step, at] = reflected(step, at, spare[_V, at], spare[_W, at])

        with code.when((first := step + 1) < a.rows):
            length, scale = _make_reflection(team, a, step, first)

            @team.each(first & -_LINE, a.columns)  # what lies before `first` is below the diagonal, and is not needed
            def _(at: Columns) -> None:
                v, w, image = spare[_V, at], spare[_W, at], code.variable(code.value(0, a.dtype).splat(at.lanes))
                with code.loop(first, a.rows) as row:
                    a[row, at] = value = reflected(row, at, v, w)
                    image.value = team.multiply_add(a[step, row], value, image.value)
                spare[_IMAGE, at] = image.value * scale

            overlap = team.total(first, a.columns, lambda at: a[step, at] * spare[_IMAGE, at]) * scale * 0.5

            @team.each(first & -_LINE, a.columns)
            def _(at: Columns) -> None:
                v, is_done = a[step, at], at.numbers < first
                spare[_V, at] = emit.select(is_done, 0, v)
                spare[_W, at] = emit.select(is_done, 0, overlap * v - spare[_IMAGE, at])

            with team.alone():
                a[step, first], scales[0, step] = length, scale


# The rows of the `lines` of `diagonalize`. Each of two sweeps has the tangents of its half angles, and then its sines.
DIAGONAL, BESIDE, _EARLY, _LATE, LINES = 0, 1, 2, 4, 6


def _chase(team: Team, lines: Matrix, first: Value, last: Value, sweep: Value) -> None:
    """One QR step with Wilkinson's shift: plane rotations that chase a bulge down from `first` to `last`.

    Its time is that of its longest chain of operations, so the next rotation's length waits for no square root.
    """
    code = team.code
    corner, half_gap = lines[BESIDE, last - 1], (lines[DIAGONAL, last - 1] - lines[DIAGONAL, last]) * 0.5
    reach = half_gap + code.intrinsic("copysign", _root(half_gap * half_gap + corner * corner), half_gap)
    head, beside = code.variable(lines[DIAGONAL, first]), code.variable(lines[BESIDE, first])
    lead = code.variable(head.value - lines[DIAGONAL, last] + corner * corner / reach)
    bulge, bulge_squared = code.variable(beside.value), code.variable(beside.value * beside.value)
    with code.loop(first, last) as at:
        squares = code.variable(team.multiply_add(lead.value, lead.value, bulge_squared.value))
        root = code.variable(code.intrinsic("copysign", _root(squares.value), lead.value))  # for a positive cosine
        length = code.variable(root.value)
        with code.when(squares.value < _NO_SQUARE):  # there is nothing to turn
            length.value, bulge.value = lead.value, code.value(0, lines.dtype)
            lead.value = squares.value = root.value = code.value(1, lines.dtype)
        with code.when(at > first):
            lines[BESIDE, at - 1] = length.value
        below, further = lines[DIAGONAL, at + 1], lines[BESIDE, emit.least(at + 1, last - 1)]
        inverse = 1 / squares.value
        along, across = lead.value * inverse, bulge.value * inverse  # the cosine and the sine, over the length
        turn = team.multiply_add(below - head.value, bulge.value, 2 * beside.value * lead.value)  # times the length
        cos, sin, moved = along * root.value, across * root.value, across * turn
        lines[DIAGONAL, at], lines[sweep, at], lines[sweep + 1, at] = head.value + moved, sin / (1 + cos), sin
        head.value, lead.value = below - moved, team.multiply_add(along, turn, -beside.value)
        bulge_squared.value = across * bulge.value * (further * further)
        beside.value, bulge.value = cos * further, sin * further
    lines[DIAGONAL, last], lines[BESIDE, last - 1] = head.value, lead.value


def _turn_twice(team: Team, vectors: Matrix, lines: Matrix, first: Value, last: Value) -> None:
    """Two sweeps' rotations in one pass, the late one a row behind. A pass for each would wait for memory."""
    code = team.code

    def turned(sweep: int, row: Value, upper: Value, lower: Value) -> tuple[Value, Value]:
        """As three shears, which is one multiplication fewer."""
        slope, sin = lines[sweep, row], lines[sweep + 1, row]
        upper = team.multiply_add(slope, lower, upper)
        lower = team.multiply_add(-sin, upper, lower)
        return team.multiply_add(slope, lower, upper), lower

    @team.each(0, vectors.columns)
    def _(at: Columns) -> None:
        late, early = map(code.variable, turned(_EARLY, first, vectors[first, at], vectors[first + 1, at]))
        with code.loop(first + 1, last) as row:
            passed, early.value = turned(_EARLY, row, early.value, vectors[row + 1, at])
            vectors[row - 1, at], late.value = turned(_LATE, row - 1, late.value, passed)
        vectors[last - 1, at], vectors[last, at] = turned(_LATE, last - 1, late.value, early.value)


def diagonalize(team: Team, vectors: Matrix, lines: Matrix, is_rough: bool) -> None:
    """Leave a tridiagonal matrix's eigenvalues on its diagonal, and turn the rows of `vectors` as its rows were turned.

    Wilkinson's shift always converges. Should rounding ever stop it, the values that are left are NaN. With `is_rough`
    it stops at what float32 could not show.
    """
    code, epsilon = team.code, _ROUGH_EPSILON if is_rough else _EPSILON

    def is_joined(row: Value) -> Value:
        """To the row before it."""
        joined = code.variable(row > 0)
        with code.when(joined.value):
            neighbours = _size(lines[DIAGONAL, row - 1]) + _size(lines[DIAGONAL, row])
            joined.value = _size(lines[BESIDE, row - 1]) > neighbours * epsilon + _NEGLIGIBLE
        return joined.value

    last, sweeps = code.variable(lines.columns - 1), code.variable(0)

    def pass_finished_rows() -> None:
        with code.as_long_as(lambda: (last.value > 0) & (~is_joined(last.value) | (sweeps.value >= _MOST_SWEEPS))):
            with code.when(is_joined(last.value)), team.alone():
                lines[DIAGONAL, last.value] = code.value(float("nan"), lines.dtype)
            last.value, sweeps.value = last.value - 1, code.value(0)

    pass_finished_rows()
    with code.as_long_as(lambda: last.value > 0):
        top, bottom = code.variable(last.value), last.value

        @team.each(0, bottom)
        def _(at: Columns) -> None:  # rows that a sweep does not reach stay as they are
            for line in range(_EARLY, LINES):
                lines[line, at] = code.value(0, lines.dtype).splat(at.lanes)

        with code.loop(_EARLY, LINES, _LATE - _EARLY) as sweep, code.when(last.value > 0):
            sweeps.value += 1
            first = code.variable(last.value - 1)
            with code.as_long_as(lambda: is_joined(first.value)):
                first.value -= 1
            with team.alone():
                _chase(team, lines, first.value, last.value, sweep)
            top.value = emit.least(top.value, first.value)
            pass_finished_rows()
        _turn_twice(team, vectors, lines, top.value, bottom)


def sort_rows(team: Team, x: Matrix, keys: Matrix, descending: bool) -> None:
    """Sort the first row of `keys`, and the rows of x with it. Selection moves each row once."""
    with team.code.loop(0, keys.columns - 1) as row:
        best = team.place_of_greatest(row, keys.columns, lambda at: keys[0, at] if descending else -keys[0, at])
        with team.code.when(best != row):
            with team.alone():
                _swap(keys, (0, row), (0, best))
            team.each(0, x.columns)(lambda at: _swap(x, (row, at), (best, at)))
