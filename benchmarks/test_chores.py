import pytest

from benchmarks.chores import DATA_SETS, MODELS, OPTIMIZERS
from benchmarks.targets import at_least


@pytest.fixture
def compare(rivals, race, report):
    def run(title, row, workload, *arguments):
        for rival in rivals:
            rival.set_up(f"chores.{workload}", *arguments)
            rival.step(2)
        ours, theirs = race(rivals, rounds=3, steps=3, summary=min)
        assert (rivals[0].result or 0) == pytest.approx(rivals[1].result or 0, rel=1e-3)
        times = {"minitensor": f"{1e3 * ours:.2f}", "Tuned PyTorch": f"{1e3 * theirs:.2f}"}
        report(f"{title}, in ms", row | times | {"Speed (1x)": at_least(theirs / ours, 1)})

    return run


@pytest.mark.parametrize("data_set", DATA_SETS)
def test_epoch(data_set, compare):
    compare("A shuffled epoch in batches of 64, with no workers", {"Samples": data_set}, "epoch", data_set)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, model, compare):
    compare("Updates", {"Work": name, "Tensors": model}, "optimizer_step", model, name)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("name", "workload"), [("`zero_grad(False)`", "zero_grad"), ("`clip_grad_norm_`", "clip")])
def test_gradients(name, workload, model, compare):
    compare("Updates", {"Work": name, "Tensors": model}, workload, model)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("form", ["safetensors", "PyTorch's"])
@pytest.mark.parametrize("work", ["save", "load"])
def test_file(work, form, model, compare, tmp_path):
    row = {"Work": f"`{work}`", "Our form": form, "Tensors": model}
    compare("A state dict", row, work, model, form == "PyTorch's", str(tmp_path))
