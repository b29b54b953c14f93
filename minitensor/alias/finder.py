"""The import hook, and the modules that it makes. They hand out minitensor's own classes and functions."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from minitensor.alias import inert
from minitensor.alias.names import FILES, MOVED, PRIVATE, VERSIONS, home_of


def exists(name: str) -> bool:
    is_ours = name.partition(".")[0] in VERSIONS
    return is_ours and (home_of(name) is not None or name in MOVED or name in inert.MODULES)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _differs(module: str, name: str) -> bool:
    """Whether the home means something else by the name, so that an assignment must not reach it."""
    return f"{module}.{name}" in PRIVATE or name in MOVED.get(module, ())


def _may_be_copied(name: str, value: object) -> bool:
    """A plain value may be a setting that changes, and a module is reached by its own alias."""
    return not _is_dunder(name) and not isinstance(value, ModuleType | int | float | str | None)


class Alias(ModuleType):
    """One of PyTorch's modules. It has what its home in minitensor has, and then the placeholders for its name.

    Assignments reach the home too, as libraries replace functions, those of `nn.init` for one, for a while.
    """

    def __getattr__(self, name: str) -> Any:
        path, home = f"{self.__name__}.{name}", home_of(self.__name__)
        if name in MOVED.get(self.__name__, ()):
            return pkgutil.resolve_name(MOVED[self.__name__][name])
        if home is not None and path not in PRIVATE and hasattr(home, name):
            member = getattr(home, name)
            return importlib.import_module(path) if isinstance(member, ModuleType) and exists(path) else member
        package = home_of(self.__name__.rpartition(".")[0]) if self.__name__ in FILES else None
        if name in getattr(package, "__all__", ()):
            return getattr(package, name)
        if name in (placeholders := inert.MODULES.get(self.__name__, {})):
            return placeholders[name]
        if not _is_dunder(name) and exists(path):  # PyTorch imports most of its packages unasked
            return importlib.import_module(path)
        raise AttributeError(f"module {self.__name__!r}, which is minitensor here, has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        home = home_of(self.__name__)
        if isinstance(value, Alias):  # an import binds a submodule, which must not hide a function of its name
            if not callable(getattr(home, name, None)):
                vars(self)[name] = value
        elif home is None or _is_dunder(name) or _differs(self.__name__, name):
            vars(self)[name] = value
        else:
            setattr(home, name, value)
            vars(self).pop(name, None)
            if _may_be_copied(name, value):
                vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        home = home_of(self.__name__)
        if home is not None and name in vars(home) and not _differs(self.__name__, name):
            vars(self).pop(name, None)
            delattr(home, name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> Iterable[str]:
        listed = [*MOVED.get(self.__name__, ()), *inert.MODULES.get(self.__name__, ())]
        names = {*vars(self), *dir(home_of(self.__name__) or self.__class__), *listed}
        return [name for name in names if f"{self.__name__}.{name}" not in PRIVATE]


class Finder(MetaPathFinder, Loader):
    """It is asked before all others, so it does not matter whether PyTorch is installed."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not exists(fullname):
            return None
        home = home_of(fullname)
        is_package = home is None or hasattr(home, "__path__")
        return ModuleSpec(fullname, self, origin=getattr(home, "__file__", None), is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> Alias:
        return Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        members, name = vars(module), module.__name__
        members["__path__"] = []  # any may have submodules, and only this finder knows them
        if name in VERSIONS:
            members["__version__"] = VERSIONS[name]
        if (home := home_of(name)) is not None:
            # Copies make a look-up as quick as in any module, and serve `models.__dict__[name]`.
            moved = MOVED.get(name, ())
            members |= {key: x for key, x in vars(home).items() if _may_be_copied(key, x) and key not in moved}
            members["__doc__"] = home.__doc__

    def get_code(self, fullname: str) -> CodeType:
        """What `python -m` runs."""
        home = home_of(fullname)
        assert home is not None
        return compile(f"import runpy; runpy.run_path({home.__file__!r}, run_name='__main__')", fullname, "exec")
