"""Imports go one way, and the package list is whole."""

import ast
import configparser

import pytest

from tests.support import ROOT

# Each may import only itself and those before it.
LAYERS = ["base", "env", "memory", "vm", "core", "ops", "serialization", "linalg", "autograd", "optim", "methods"]
LAYERS += ["module", "amp", "distributed", "multiprocessing", "utils", "cpu", "cuda", "remat", "backends", "profiler"]
LAYERS += ["accelerator", "random", "graph", "nn", "compiler", "vision", "old_pickles", "__init__"]
LIBRARY = sorted((ROOT / "minitensor").rglob("*.py"))
KERNELS = sorted((ROOT / "kernels" / "minitensor_kernels").rglob("*.py"))


def imports(path):
    """Dotted names of all that a file imports when it runs, at any depth."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)


def test_each_package_imports_only_those_below_it():
    for path in LIBRARY:
        allowed = LAYERS[: LAYERS.index(path.relative_to(ROOT).parts[1].removesuffix(".py")) + 1]
        if path.match("cuda/build.py"):  # a command that nothing imports, so it stands at the top
            allowed = LAYERS
        for name in imports(path):
            package, layer, *_ = [*name.split("."), None]
            assert package != "minitensor" or layer in allowed, f"{path} imports {name}"


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [(KERNELS, {"minitensor", "numpy", "scipy", "torch"}), (LIBRARY, {"numba", "scipy", "torch"})],
)
def test_forbidden_imports(files, forbidden):
    assert files
    files = [path for path in files if "emulator" not in path.parts]  # it stands in for hardware, and may use NumPy
    assert not [(path, name) for path in files for name in imports(path) if name.partition(".")[0] in forbidden]


def test_kernels_import_each_other_in_the_form_that_the_cache_follows():
    assert not [path for path in KERNELS if "\nimport minitensor_kernels" in path.read_text()]


def test_setup_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT).as_posix().removeprefix("kernels/") for path in LIBRARY + KERNELS}
    assert set(setup["options"]["packages"].split()) == {folder.replace("/", ".") for folder in folders}
