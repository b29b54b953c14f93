"""Imports go one way, importing patches next to nothing, and the package list is whole."""

import ast
import configparser
import functools
import graphlib
import re

import pytest

from tests.support import ROOT, run_python

LIBRARY = sorted((ROOT / "minitensor").rglob("*.py"))
KERNELS = sorted((ROOT / "kernels" / "minitensor_kernels").rglob("*.py"))


def dotted(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("kernels.").removesuffix(".__init__")


FILES = {dotted(path): path for path in LIBRARY + KERNELS}


@functools.cache
def tree(path):
    return ast.parse(path.read_text())


def imports_in(path):
    """The modules that a file imports, at any depth, even if only for types."""
    pending = [tree(path)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (x if (x := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names)
        elif not (path.match("core/tensor.py") and is_for_types(node)):  # a tensor must name its methods and its node
            pending += ast.iter_child_nodes(node)


@functools.cache
def imports(path):
    return set(imports_in(path))


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imports_out_of_order(package, heading):
    """Each part may import only itself and the rows before its own, in the table of CONTRIBUTING.md."""
    table = (ROOT / "CONTRIBUTING.md").read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    row_of = {name: number for number, row in enumerate(rows) for name in row}

    def part(module):
        return module.removeprefix(package).removeprefix(".").partition(".")[0] or "__init__"

    inside = {name for name in FILES if f"{name}.".startswith(f"{package}.")}
    return [
        (name, target)
        for name in sorted(inside - {"minitensor.cuda.build"})  # a command that nothing imports, so it is at the top
        for target in inside.intersection(imports(FILES[name]))
        if part(target) != part(name) and row_of[part(target)] >= row_of[part(name)]
    ]


def test_each_package_imports_only_the_layers_before_it():
    assert imports_out_of_order("minitensor", "Layer") == []


def test_each_folder_of_ops_imports_only_those_before_it():
    assert imports_out_of_order("minitensor.ops", "Folder") == []


def test_no_files_import_each_other():
    graphlib.TopologicalSorter({dotted(path): imports(path) for path in LIBRARY}).prepare()


def test_every_import_is_of_a_file_that_exists():
    """`old_pickles.py` would answer for one that has moved."""
    code = [path for folder in ("tests", "examples", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    ours = {(path, name) for path in LIBRARY + code for name in imports(path) if name.startswith("minitensor.")}
    assert [(path, name) for path, name in ours if name not in FILES] == []


def test_only_the_vm_and_the_graph_ask_which_executor_there_is():
    """All else goes through `Executor` and `Interceptor`."""
    allowed = "minitensor.vm", "minitensor.graph", "minitensor.remat", "minitensor.base.devices"
    asking = "tracer", "_tracer", "Tracer", "is_traced", "rematable", "remat_executor", "RematExecutor"
    asking += "TracedStorage", "CpuExecutor", "MetaExecutor", "MetaStorage", "meta_executor"
    found = {
        (dotted(path), name)
        for path in LIBRARY
        if not dotted(path).startswith(allowed)
        for node in ast.walk(tree(path))
        for field in ("id", "attr", "arg", "name")
        if (name := getattr(node, field, None)) in asking
    }
    assert found == set()


def run_at_import(node):
    """The nodes that are not inside a function."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield child
            yield from run_at_import(child)


def patches(path):
    """What importing a file assigns to, within things that it has imported."""
    nodes = list(run_at_import(tree(path)))
    foreign = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    for node in nodes:
        is_assigned = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_assigned or (isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"):
            owner = node.value if is_assigned else node.args[0]
            if foreign & {name.id for name in ast.walk(owner) if isinstance(name, ast.Name)}:
                yield ast.unparse(node)


def test_no_file_patches_another():
    found = {dotted(path): patched for path in LIBRARY if (patched := list(patches(path)))}
    own_class = ["sys.modules[__name__].__class__"]  # a module's way to have properties
    assert found == {"minitensor.backends": own_class, "minitensor.backends.cudnn": own_class}


def test_importing_changes_only_two_things_in_python():
    """A hook keeps Ctrl-C from being lost in a finalizer, and a finder opens old pickles."""
    script = """
        import builtins, os, signal, sys, threading, numpy

        def state():
            found = {f"{x.__name__}.{k}": v for x in (builtins, numpy, os, sys, threading) for k, v in vars(x).items()}
            found |= {f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()}
            found |= {f"SystemExit.{name}": value for name, value in vars(SystemExit).items()}
            return found | {f"finder from {type(x).__module__}": x for x in sys.meta_path}

        before = state()
        import minitensor, minitensor.vision
        print(*sorted(name for name, x in state().items() if before.get(name) is not x and type(x) is not type(sys)))
    """
    assert run_python(script).strip() == "finder from minitensor.old_pickles sys.unraisablehook"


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


def outside(*places):
    inside = [ROOT / "minitensor" / place for place in places]
    return [path for path in LIBRARY if not any(map(path.is_relative_to, inside))]


def test_addresses_leave_the_vm_only_through_pins():
    # These have addresses of other things: a kernel's buffers, what MPI is handed, and shared segments.
    for path in outside(
        "vm", "memory", "ops/fusion", "ops/nn", "distributed/communicator.py", "utils/data/segments.py"
    ):
        source = path.read_text()
        pins = set(re.findall(r"\.pin\(.*?\) as (\w+)", source))
        assert set(re.findall(r"(\w*)\.address\b", source)) <= pins, f"{path} takes an address with no pin"
