"""Opens the pickles of release 0.1 that name a class or a function in a file that has since moved.

A pickle imports each file that it names. So a finder, asked after all others, makes a stand-in for each old one. This
serves stored data alone: a new release adds the files that it moves, and no code may import them.
"""

from __future__ import annotations

import pkgutil
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_OPS = """
activation arithmetic attention brackets comparison contractions convolution copies counting creation diagonals
distances einsum elementwise elementwise_losses embedding indexing interpolation joining layer_norm lookup loss
masking matmul normalization norms piecewise_activations pooling random rearranging reduction sampling scans
scattering sequences shaping smooth_activations special tensor_types transposed_convolution trigonometry
unary views windows
"""
_PUBLIC = ["", "nn.functional", "linalg", "Tensor"]
# For each old file, where its members are now. Those of `ops` go by their public names, but results' types have none.
_MOVED = {
    **{f"minitensor.ops.{name}": _PUBLIC for name in _OPS.split()},
    # Other functions have since taken some of these files' names.
    **{f"minitensor.ops.{name}": ["nn.functional", *_PUBLIC] for name in ("layer_norm", "normalization", "sequences")},
    "minitensor.ops.windows": ["Tensor", *_PUBLIC],
    "minitensor.ops.ranking": [*_PUBLIC, "ops.math.sorting"],
    "minitensor.ops.statistics": [*_PUBLIC, "ops.math.statistics"],
    "minitensor.cuda.cards": ["cuda"],
    "minitensor.nn.modules.data_parallel": ["nn"],
    "minitensor.nn.modules.hooks": ["module.hooks"],
    "minitensor.nn.modules.loading": ["module.loading"],
    "minitensor.vision.augmentation": ["vision.transforms"],
    "minitensor.vision.image_ops": ["vision.transforms"],
}


def _find(old: str, name: str) -> object:
    for home in _MOVED[old]:
        for member in vars(pkgutil.resolve_name(f"minitensor.{home}".rstrip("."))).values():
            if callable(member) and getattr(member, "__name__", None) == name:
                return member
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


class _OldFiles(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__)


def install() -> None:
    sys.meta_path.append(_OldFiles())
