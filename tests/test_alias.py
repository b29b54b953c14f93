"""`python -m minitensor`, and the `torch` that it gives. The alias lasts for a process's life, so each has its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from minitensor.alias import inert, names
from minitensor.alias.finder import exists
from tests.support import run_python


@pytest.fixture
def run(tmp_path):
    """Runs `python -m minitensor` in a folder that has these files, and where a real PyTorch seems to be installed."""

    def run(*words, status=0, **files):
        files = {"installed/torch/__init__": "raise SystemExit('the real one')", **files}
        for name, source in files.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source))
        folders = filter(None, [str(tmp_path / "installed"), os.environ.get("PYTHONPATH")])
        env = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "MINITENSOR_CUDA": "", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "minitensor", *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_a_script_runs_as_under_python(run):
    script = """
        import sys, beside, torch
        print(__name__, sys.argv, sys.modules["__main__"].torch.Tensor.__module__.partition(".")[0])
    """
    printed = run("tool/go.py", "--budget", "-m", "--", "x", **{"tool/go": script, "tool/beside": ""})
    assert printed == "__main__ ['tool/go.py', '--budget', '-m', '--', 'x'] minitensor\n"


def test_a_package_runs_and_gives_its_status(run):
    files = {"tool/__init__": "import torch", "tool/part": "", "tool/__main__": "from . import part; exit(7)"}
    run("-m", "tool", "--help", status=7, **files)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "cannot open 'absent.py'"),
        (["-m", "absent.too"], "no module named absent.too"),
        (["--budget", "much", "-c", "1"], "'much' is not a size"),
    ],
)
@pytest.mark.slow
def test_a_bad_command_line(run, words, complaint):
    assert complaint in run(*words, status=2)


def test_children_have_the_alias_and_the_budget(run):
    script = """
        import multiprocessing, subprocess, sys, torch

        def report():
            print(torch.__version__, torch.remat.get_budget(), flush=True)

        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=report)).start()
            child.join()
            subprocess.run([sys.executable, "-c", "from torchvision import models; import go; go.report()"], check=True)
    """
    assert run("--budget", "2MB", "go.py", go=script) == "2.13.0+minitensor 2097152\n" * 2


def test_the_names(run):
    script = """
        import importlib.metadata, importlib.util, pickle, sys
        from unittest import mock

        import minitensor as flow, pytest, torch, torchvision
        from torch.nn.modules.container import ModuleDict
        from torch.nn.modules.sparse import Embedding
        from torch.optim.adamw import AdamW
        from torch.utils.data.dataloader import default_collate
        from minitensor.alias import inert, names

        assert (torch.Tensor, torch.nn.functional.relu) == (flow.Tensor, flow.nn.functional.relu)
        assert (ModuleDict, Embedding, AdamW) == (flow.nn.ModuleDict, flow.nn.Embedding, flow.optim.AdamW)
        assert default_collate is flow.utils.data.default_collate
        assert torchvision.models.resnet18 is flow.vision.models.resnet18
        assert torch.ops is flow.library.ops and torch.autograd.gradcheck is flow.autograd.gradcheck

        for library in torch, torchvision:
            assert importlib.metadata.version(library.__name__) == library.__version__
        assert "2.6" < torch.__version__ < "2.100" and torch.__version__ >= (2, 13) and torch.version.cuda is None
        assert f"{torch.float32} {torch.Size([2])} {torch.strided}" == "torch.float32 torch.Size([2]) torch.strided"
        assert pickle.loads(pickle.dumps(torch.float32)) is torch.float32

        assert not any(hasattr(torch, name) for name in ("vm", "npu", "_inductor", "nonsense"))
        assert not any(map(importlib.util.find_spec, ("torch.core", "torch.nn.modules.nonsense", "torch.ops")))

        original = flow.nn.init.zeros_
        with mock.patch("torch.nn.init.zeros_") as patched:
            assert flow.nn.init.zeros_ is torch.nn.init.zeros_ is patched
        assert flow.nn.init.zeros_ is torch.nn.init.zeros_ is original
        original = flow.save
        with mock.patch("torch.save") as patched:
            assert (flow.save, torch.save) == (original, patched)
        assert (flow.save, torch.save) == (original, flow.serialization.save_for_pytorch)

        for module in *names.FILES, *names.HOMES:
            importlib.import_module(module)
        for module, members in [*names.MOVED.items(), *inert.MODULES.items()]:
            for name in members:
                getattr(importlib.import_module(module), name)

        class Mine(torch.distributed.tensor.DTensor):
            pass

        assert not isinstance(torch.Size(), Mine) and not torch.jit.is_tracing()
        assert torch.jit.script(len) is torch.jit.ignore(drop=True)(len) is len
        for name, placeholder in ("torch.jit.trace", torch.jit.trace), ("DTensor", Mine):
            with pytest.raises(NotImplementedError, match=name):
                placeholder()
        counter = torch.utils.flop_counter.FlopCounterMode(display=False)
        assert (counter.get_total_flops(), counter.get_flop_counts()) == (0, {})
        with pytest.raises(NotImplementedError, match="FlopCounterMode"), counter:
            pass
        assert torch._C._nn._parse_to("meta", torch.half, True) == (torch.device("meta"), torch.half, True, None)
    """
    run("-c", textwrap.dedent(script))


def test_older_spellings(run):
    script = """
        import torch
        from torch.utils.data._utils.collate import default_collate

        x = torch.tensor([[-1.0], [2.0]], requires_grad=True)
        torch.embedding(x, torch.tensor([1, 1, 0]), 0).sum().backward()
        assert x.grad.tolist() == [[0], [2]] and torch.fill(x, 3).tolist() == [[3], [3]]
        assert torch.dropout(x, 1.0, False) is x and not torch.dropout(x, 1.0, train=True).any()
        assert torch.clamp_(y := x.detach(), 0, 1) is y and x.tolist() == [[0], [1]]
        assert torch.nn.init.constant(x, 5).tolist() == [[5], [5]]
        assert torch.is_storage(x.storage()) and torch.is_storage(x.untyped_storage()) and not torch.is_storage(x)
    """
    run("-c", textwrap.dedent(script))


def test_no_placeholder_stands_behind_a_real_name():
    hidden = [
        (path, name)
        for path, members in inert.MODULES.items()
        for name in members
        if hasattr(names.home_of(path), name)
    ]
    assert hidden == []
    assert all(map(exists, inert.MODULES))


def test_install_in_a_notebook():
    script = """
        import sys, types, minitensor.alias

        sys.modules["torch"] = types.ModuleType("torch")
        try:
            minitensor.alias.install()
        except RuntimeError as error:
            print(error)
        del sys.modules["torch"]
        minitensor.alias.install()
        import torch
        minitensor.alias.install()
        print(torch.nn.Linear is minitensor.nn.Linear, sys.path.count(minitensor.alias.SITE))
    """
    refusal, result = run_python(script).splitlines()
    assert "the real torch is imported already" in refusal
    assert result == "True 1"
