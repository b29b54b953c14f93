"""Makes `import torch` and `import torchvision` mean minitensor, so that PyTorch programs run as they are."""

import importlib
import os
import sys

from minitensor.alias.finder import Alias, Finder
from minitensor.alias.names import VERSIONS
from minitensor.base import naming

__all__ = ["install"]

SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def install() -> None:
    """From now on `torch` and `torchvision` mean minitensor, in this process and in those that it starts.

    Call it before anything imports either. It is what `python -m minitensor` does, for a notebook.
    """
    for name in VERSIONS:
        if not isinstance(sys.modules.get(name), Alias | None):
            raise RuntimeError(
                f"install: the real {name} is imported already, and cannot be replaced. Restart Python, or the "
                "notebook's kernel, and call install() before any other import"
            )
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
    naming.library = "torch"
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers fetches binaries that are built for PyTorch
    # The site has the versions that `importlib.metadata` reports, and the packages that a child process finds.
    if SITE not in sys.path:
        sys.path.insert(0, SITE)
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *others])


def take_over(name: str) -> None:
    """Replace a package of the site as it is imported. An import gives whatever is left in `sys.modules`."""
    del sys.modules[name]
    install()
    importlib.import_module(name)
