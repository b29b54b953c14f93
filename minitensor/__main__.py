"""Run a PyTorch program as it is, with `torch` and `torchvision` meaning minitensor."""

import argparse

from minitensor import alias
from minitensor.alias import running
from minitensor.alias.budgeting import budgeted
from minitensor.vm import budgets


def _size(text: str) -> str:
    try:
        budgets.parse_size("SIZE", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [--budget SIZE] [--dry-run] (script.py | -m module | -c command) [args ...]"
    parser = argparse.ArgumentParser("python -m minitensor", usage, __doc__, allow_abbrev=False)
    parser.add_argument("--budget", metavar="SIZE", type=_size, help="the most memory for tensors: 600MB, 2GB or auto")
    parser.add_argument("--dry-run", action="store_true", help="only say whether the program's first steps fit")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("-m", dest="find", action="store_const", const=running.module, help="run a module")
    kinds.add_argument("-c", dest="find", action="store_const", const=running.command, help="run a string")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if not options.words:
        parser.error("name a script, a module or a command to run")
    target, *arguments = options.words
    alias.install()
    try:
        program = (options.find or running.script)(target)
    except running.NoProgramError as error:
        parser.error(str(error))
    with budgeted(options.budget, options.dry_run):
        program.run(arguments)


if __name__ == "__main__":
    main()
