"""Times every row of the op table against tuned PyTorch, and prints the worst first."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.ops import cases, racing
from benchmarks.sides import HELD_TO_AVX2, DiedError, Side
from benchmarks.tables import table_lines


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.ops", description=__doc__)
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the rows whose names match it")
    parser.add_argument("--sizes", nargs="+", choices=cases.SIZES, default=cases.SIZES[:2])
    parser.add_argument("--dtypes", nargs="+", choices=[*cases.DTYPES, "float16", "float64"], default=cases.DTYPES)
    parser.add_argument("--layouts", nargs="+", choices=cases.LAYOUTS, default=cases.LAYOUTS)
    parser.add_argument("--passes", nargs="+", choices=cases.PASSES, default=cases.PASSES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="hold both libraries to AVX2")
    parser.add_argument("--all", action="store_true", help="print every timing, and not only each op's worst")
    parser.add_argument("--out", type=Path, default=Path("build/ops.json"), help="the timings, with a plot beside them")
    return parser.parse_args()


def race_all(arguments):
    """The results, and why each other case has none. A crash costs only the case that met it."""
    results, left_out, environment = [], [], HELD_TO_AVX2 if arguments.avx2 else {}
    waiting = ((size, row) for size in arguments.sizes for row in cases.cases(size) if re.search(arguments.k, row.name))
    while True:
        with Side("minitensor", **environment) as ours, Side("tuned", **environment) as theirs:
            for size, row in waiting:
                try:
                    if variants := cases.variants(row, size, arguments.dtypes, arguments.layouts, arguments.passes):
                        results += racing.race(ours, theirs, row, size, variants, arguments.rounds)
                except racing.NotRacedError as error:
                    left_out.append(str(error))
                except DiedError as error:
                    left_out.append(f"{row.name}, {size}: {error}")
                    break
            else:
                return results, left_out


def main(arguments):
    results, left_out = race_all(arguments)
    if results:
        racing.save(arguments.out, results)
        shown = sorted(results, key=lambda result: result.speed) if arguments.all else racing.worst_of_each_op(results)
        for rows in [result.cells() for result in shown], list(racing.summary(results)):
            print("", *table_lines(rows), sep="\n")
    if left_out or not results:
        sys.exit("\n".join(["Not raced:", *left_out]) if left_out else f"No row's name matches {arguments.k!r}")


if __name__ == "__main__":
    main(parse_arguments())
