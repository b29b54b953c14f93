"""Running a script, a module or a command as Python itself would.

Unlike `runpy`, this leaves the program as `__main__` for good, for its threads and its exit handlers.
"""

import builtins
import importlib.util
import io
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple


class NoProgramError(Exception):
    pass


class Program(NamedTuple):
    code: CodeType
    name: str  # for `sys.argv[0]`
    members: dict[str, Any]

    def run(self, arguments: list[str]) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(self.members, __builtins__=builtins)
        sys.argv[:] = [self.name, *arguments]
        exec(self.code, vars(main))


def _search_first(folder: str) -> None:
    """In the place of the working folder, which `python -m minitensor` has put first."""
    if not sys.flags.safe_path:
        sys.path[sys.path.index(os.getcwd()) if os.getcwd() in sys.path else 0] = folder


def _of_spec(spec: ModuleSpec, name: str) -> Program:
    loader: Any = spec.loader
    if (code := loader.get_code(spec.name)) is None:
        raise NoProgramError(f"the module {spec.name} has no code to run")
    members = {"__file__": spec.origin, "__loader__": loader, "__package__": spec.parent, "__spec__": spec}
    return Program(code, name, members)


def command(source: str) -> Program:
    _search_first("")
    return Program(compile(source, "<string>", "exec"), "-c", {})


def module(name: str) -> Program:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # its package lacks something else
            raise
        spec = None
    if spec is None:
        raise NoProgramError(f"no module named {name}")
    if spec.submodule_search_locations is not None:
        return module(f"{name}.__main__")
    return _of_spec(spec, spec.origin or name)


def script(path: str) -> Program:
    whole = os.path.abspath(path)
    if importer := pkgutil.get_importer(whole):  # a folder or a zip file
        _search_first(whole)
        if (spec := importer.find_spec("__main__")) is None:
            raise NoProgramError(f"there is no __main__.py in {path!r}")
        return _of_spec(spec, path)
    try:
        with io.open_code(whole) as file:
            source = file.read()
    except OSError as error:
        raise NoProgramError(f"cannot open {path!r}: {error.strerror}") from None
    _search_first(os.path.dirname(os.path.realpath(path)))
    members = {"__file__": whole, "__loader__": SourceFileLoader("__main__", whole)}
    return Program(compile(source, whole, "exec"), path, members)
