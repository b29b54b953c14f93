"""The process that undoes a dry run's changes to files. It outlives the run, so it does that even after a kill.

Each line of its input is a path that the run is about to make, and where the file that was there is about to go. An
empty line, or the end of the input, ends the run. This is a script, which starts quickly as it imports no package.
"""

import json
import os
from contextlib import suppress
from itertools import takewhile


def _undo(path: str, original: str | None) -> None:
    if os.path.realpath(folder := os.path.dirname(path)) != folder:  # a link has since taken the place of a folder
        return
    if original:
        os.replace(original, path)
    elif os.path.isdir(path) and not os.path.islink(path):
        os.rmdir(path)
    else:
        os.unlink(path)


def main() -> None:
    with open(0) as lines:  # once it is closed, whatever is left of the run can change nothing more
        changes = [json.loads(line) for line in takewhile(str.strip, lines) if line.endswith("\n")]
    for change in reversed(changes):
        with suppress(OSError):  # it was never made, it has gone, or another process has put something in it
            _undo(*change)


if __name__ == "__main__":
    main()
