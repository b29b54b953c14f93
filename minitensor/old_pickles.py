"""Opens the pickles of release 0.1 that name a class or a function in a file that has since moved.

A pickle imports each file that it names. So a finder, asked after all others, makes a stand-in for each old one. This
serves stored data alone: a new release adds the files that it moves, and no code may import them.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each old file, where its public names are now.
_MOVED = {
    "minitensor.cuda.cards": ["minitensor.cuda"],
    "minitensor.nn.modules.data_parallel": ["minitensor.nn"],
    "minitensor.nn.modules.hooks": ["minitensor.module.hooks"],
    "minitensor.nn.modules.loading": ["minitensor.module.loading"],
}


def _find(old: str, name: str) -> object:
    for home in _MOVED[old]:
        if name in (members := vars(importlib.import_module(home))) and not name.startswith("__"):
            return members[name]
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


class _OldFiles(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__)


def install() -> None:
    sys.meta_path.append(_OldFiles())
