import contextlib
import io
import itertools
import math
import re
import shutil
import signal
import sys

import pytest

import minitensor as flow
from examples import resnet50 as example
from minitensor.utils.data import DataLoader
from minitensor.vision import models
from minitensor.vm.runtime import using_driver
from tests.distributed.ranks import launcher, run_ranks, started
from tests.support import ROOT, assert_same, finish, start_python
from tests.vision.files import BLOCK_EXTRAS, write_idx_folder, write_image_folder

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("matplotlib")

SCRIPT = f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'resnet50.py')!r}, run_name='__main__')"
TINY = ("--size", 16, "--batch-size", 4, "--lr", 0.001)


@pytest.fixture(autouse=True, scope="module")
def _no_gpu():
    """The example takes a GPU when it sees one, and the rest of the suite shows it the emulator."""
    with pytest.MonkeyPatch.context() as patch, using_driver(None):
        patch.delenv("MINITENSOR_CUDA", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example.main([str(argument) for argument in arguments])
    return output.getvalue()


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def accuracies(output):
    return [float(percent) for percent in re.findall(r"held-out accuracy ([\d.]+)%", output)]


def assert_same_tree(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_tree(actual[key], expected[key])
    elif isinstance(expected, flow.Tensor):
        assert_same(actual, expected)
    else:
        assert actual == expected


def training_state(path):
    """Without the loaders', which also hold the generators of Python and NumPy, that the example does not use."""
    return {name: value for name, value in flow.load(path, map_location="cpu").items() if name != "loaders"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with nine photos to train on, so one for the last batch, and the checkpoints "1" and "2" of a run."""
    folder, save = tmp_path_factory.mktemp("trained"), flow.save
    photos = write_image_folder(folder / "photos", {"cat": 4, "dog": 4, "émeu": 4})

    def save_evaluated(state, _):
        if len(state["history"]["loss"]) == 2 * (epochs := len(state["history"]["accuracy"]) - 1):
            save(state, folder / str(epochs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flow, "save", save_evaluated)
        run("--data", photos, *TINY, "--epochs", 2, "--save", folder / "any", "--plot", folder / "curves.png")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def saved(tmp_path):
    """A path for a checkpoint, which is too big to leave behind."""
    yield tmp_path / "saved"
    (tmp_path / "saved").unlink(missing_ok=True)


@pytest.mark.slow
def test_a_checkpoint_describes_its_model_and_run(trained):
    checkpoint = flow.load(trained / "2")
    assert checkpoint["classes"] == ["cat", "dog", "émeu"]
    assert checkpoint["preprocessing"]["size"] == 16
    assert (len(checkpoint["history"]["loss"]), len(checkpoint["history"]["accuracy"])) == (4, 3)
    assert all(map(math.isfinite, checkpoint["history"]["loss"]))


@pytest.mark.parametrize("flags", [(), TINY], ids=["flags left out", "flags repeated"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(trained, saved, tmp_path, flags):
    shutil.copy(trained / "1", saved)
    run("--resume", saved, *flags, "--plot", tmp_path / "curves.png")
    assert_same_tree(training_state(saved), training_state(trained / "2"))
    assert (tmp_path / "curves.png").read_bytes() == (trained / "curves.png").read_bytes()


@pytest.mark.parametrize(("workers", "steps"), [(0, 1), (2, 3), (0, 2)], ids=["within", "with workers", "at the end"])
@pytest.mark.slow
def test_ctrl_c_saves_within_an_epoch_and_the_run_goes_on_from_there(trained, tmp_path, monkeypatch, workers, steps):
    flags = "--data", trained / "photos", *TINY, "--epochs", 2, "--workers", workers, "--save"
    unbroken, count, loss = trained / "2", itertools.count(1), flow.nn.functional.cross_entropy
    if workers:
        run(*flags, unbroken := tmp_path / "unbroken")

    def interrupting(*arguments):
        if next(count) == steps:
            signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    monkeypatch.setattr(flow.nn.functional, "cross_entropy", interrupting)
    with pytest.raises(SystemExit, match="130"):
        run(*flags, tmp_path / "broken")
    assert len(flow.load(tmp_path / "broken")["history"]["loss"]) == steps
    run("--resume", tmp_path / "broken", "--workers", workers)
    assert_same_tree(*(training_state(path) for path in (tmp_path / "broken", unbroken)))
    shutil.rmtree(tmp_path)


def test_it_saves_as_often_as_asked(trained, saved, monkeypatch):
    steps = []
    monkeypatch.setattr(flow, "save", lambda state, _: steps.append(len(state["history"]["loss"])))
    run("--data", trained / "photos", *TINY, "--epochs", 2, "--save", saved, "--save-every", 3)
    assert steps == [2, 2, 3, 4, 4]  # each epoch before and after its evaluation


def test_an_evaluation_that_fails_costs_no_training(trained, saved, monkeypatch):
    accuracies = [0.0]
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(example, "evaluate", lambda *_: accuracies.pop())
        run("--data", trained / "photos", *TINY, "--epochs", 2, "--save", saved)
    assert len(flow.load(saved)["history"]["loss"]) == 2


def test_sigterm_saves_though_it_kills_the_workers_too(trained, saved, monkeypatch):
    hand_out = DataLoader.__iter__

    def terminated(loader):
        batches = hand_out(loader)
        if isinstance(loader.sampler, range):  # the held-out images
            yield from batches
            return
        yield next(batches)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader: worker 0 was killed by signal 15")

    monkeypatch.setattr(DataLoader, "__iter__", terminated)
    with pytest.raises(SystemExit, match="143"):
        run("--data", trained / "photos", *TINY, "--epochs", 2, "--save", saved)
    assert len(flow.load(saved)["history"]["loss"]) == 1
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--workers", 1], ["--graph", "--amp"]])
def test_two_ranks_print_and_save_once_and_resume_after_ctrl_c(trained, tmp_path, flags):
    script, common = (
        ROOT / "examples/resnet50.py",
        ("--data", trained / "photos", *TINY, "--epochs", 3, *flags, "--save"),
    )
    output = run_ranks(2, script, *common, tmp_path / "unbroken", command=launcher(2), timeout=300)
    assert output.count("with 2 ranks") == 1 and len(accuracies(output)) == 4
    with started(launcher(2), script, *common, tmp_path / "broken") as job:
        progress = itertools.accumulate(iter(lambda: job.stderr.read(1), ""))
        assert any(text.endswith("Epoch 2/") for text in progress)  # any sooner, it might stop between the epochs
        job.send_signal(signal.SIGINT)
        job.communicate(timeout=120)
    history = flow.load(tmp_path / "broken")["history"]
    assert job.returncode and len(history["loss"]) > 2 * (len(history["accuracy"]) - 1)  # an epoch has two steps
    run_ranks(2, script, "--resume", tmp_path / "broken", *flags)
    assert_same_tree(training_state(tmp_path / "broken"), training_state(tmp_path / "unbroken"))
    assert "world size of 2, not 1" in refusal("--resume", tmp_path / "broken")
    shutil.rmtree(tmp_path)


def test_a_run_is_not_resumed_with_other_settings_or_data(trained, tmp_path):
    assert "--epochs 2, not 3" in refusal("--resume", trained / "1", "--epochs", 3)
    other = write_image_folder(tmp_path, {"cat": 4, "dog": 4, "émeu": 5})
    assert "other data" in refusal("--resume", trained / "1", "--data", other)


def test_the_plot_has_curves(trained):
    with Image.open(trained / "curves.png") as plot:
        halves = [plot.crop((left, 0, left + plot.width // 2, plot.height)) for left in (0, plot.width // 2)]
    assert all((31, 119, 180, 255) in {colour for _, colour in half.getcolors(1 << 16)} for half in halves)


def test_predictions_use_the_saved_names_and_preprocessing(trained):
    paths = [trained / "photos" / name / "00.png" for name in ("cat", "dog")]
    output = run("--pretrained", trained / "2", "--predict", *paths)
    lines = output.splitlines()
    assert lines[::4] == list(map(str, paths))
    percents, names = zip(*(line.strip().split("%  ") for line in lines[1:4]), strict=True)
    assert sorted(names) == ["cat", "dog", "émeu"]
    assert sorted(percents, key=float, reverse=True) == list(percents)
    assert sum(map(float, percents)) == pytest.approx(100, abs=0.15)
    assert run("--pretrained", trained / "2", "--size", 16, "--predict", *paths) == output
    assert "missing.jpg" in refusal("--pretrained", trained / "2", "--predict", "missing.jpg")


@pytest.mark.parametrize("keeps_head", [True, False])
def test_fine_tuning_keeps_the_head_only_for_the_same_classes(trained, saved, tmp_path, keeps_head):
    data = trained / "photos" if keeps_head else write_idx_folder(tmp_path, {"train": 4, "t10k": 2}, classes=3)
    output = run("--data", data, "--pretrained", trained / "2", "--lr", 0, "--epochs", 1, "--save", saved)
    before, after = flow.load(trained / "2")["model"], flow.load(saved)["model"]
    assert ("a new head" in output) != keeps_head
    assert flow.equal(after["fc.weight"], before["fc.weight"]) == keeps_head
    assert_same(after["layer4.2.conv3.weight"], before["layer4.2.conv3.weight"])


def test_a_plain_state_dict_predicts_and_fine_tunes(trained, saved):
    flow.save(models.resnet50(num_classes=7, zero_init_residual=True).state_dict(), saved)
    output = run("--pretrained", saved, "--size", 16, "--predict", trained / "photos" / "cat" / "00.png")
    assert len(re.findall(r"%  [0-6]\n", output)) == 5
    assert "a new head" in run("--pretrained", saved, "--data", trained / "photos", *TINY, "--epochs", 1)
    assert "use --pretrained" in refusal("--resume", saved)
    flow.save(models.resnet18().state_dict(), saved)
    assert "another model" in refusal("--pretrained", saved)


@pytest.mark.slow
def test_ctrl_c_leaves_a_whole_file_and_idx_files_need_no_extra(tmp_path, saved):
    data = write_idx_folder(tmp_path / "idx", {"train": 4, "t10k": 2}, suffix=".gz")
    process = start_python(BLOCK_EXTRAS + SCRIPT, "--data", data, *TINY, "--epochs", 99, "--save", saved)
    try:
        assert any(line.startswith("Epoch 1/") for line in process.stdout)
        while process.poll() is None and len(list(tmp_path.iterdir())) == 2:
            pass  # until the next save has begun
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 130 and errors.endswith("Interrupted\n") and "Traceback" not in errors
    assert sorted(tmp_path.iterdir()) == [data, saved]
    assert len(flow.load(saved)["history"]["accuracy"]) >= 2


def test_generated_images_need_no_extra():
    output, bars = finish(start_python(BLOCK_EXTRAS + SCRIPT, "--size", 8, "--batch-size", 320, "--epochs", 1))
    assert "generated images" in output and len(accuracies(output)) == 2
    assert re.search(r"loss [\d.]+, \d+ images/s, peak \d+ MiB", bars)


def test_a_diverged_run_stops_before_it_saves(trained, saved):
    assert "lower --lr" in refusal("--data", trained / "photos", *TINY, "--lr", 1e38, "--save", saved)
    assert not saved.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing", "missing is not a folder"),
        ("--data .", "no class folders"),
        ("--save missing/model", "cannot write missing/model"),
        ("--save missing/", "cannot write missing/"),
        ("--save=", "--save is empty"),
        ("--save .", "cannot write ."),
        ("--plot missing/curves.png", "cannot write missing/curves.png"),
        ("--plot curves.doc", "curves.doc"),
        ("--plot both.png --save both.png", "same file"),
        ("--resume missing", "missing"),
        ("--resume junk", "junk"),
        ("--pretrained missing.safetensors", "missing.safetensors"),
        ("--pretrained junk", "junk"),
        ("--predict junk", "needs --pretrained"),
        ("--predict junk --pretrained junk --epochs 3", "takes only"),
        ("--batch-size 1", "--batch-size"),
        ("--workers -1", "--workers"),
        ("--save-every 5", "needs --save"),
        ("--epochs 0", "--epochs"),
        ("--lr nan", "--lr"),
        ("--size 0", "--size"),
        ("--size 100000", "100000"),
    ],
)
def test_bad_arguments_fail_in_one_line_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(example, "evaluate")
    (tmp_path / "junk").write_text("neither an image nor weights")
    assert message in refusal(*arguments.split())


def test_a_plot_without_matplotlib_fails_before_any_work(tmp_path):
    process = start_python(BLOCK_EXTRAS + SCRIPT, "--plot", tmp_path / "curves.png")
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, output, errors.count("\n")) == (1, "", 1)
    assert "needs matplotlib" in errors


@pytest.mark.slow
def test_with_no_arguments_accuracy_rises_from_chance():
    before, *_, after = accuracies(run())
    assert before < 35 and after > 90


def test_a_missing_gpu_is_refused_with_the_reason():
    assert re.match(r"error: --device cuda: .*(driver|extra|GPU)", refusal("--device", "cuda"))


def test_with_a_driver_but_no_extra_it_prints_the_install_command(monkeypatch, capsys):
    from minitensor_kernels.cuda import bindings

    monkeypatch.setattr(bindings, "driver_is_installed", lambda: True)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with using_driver(None):
        assert example.choose_device(None) == flow.device("cpu")
    assert re.search(r'Using the CPU: .*pip install "\.\[cuda\]"', capsys.readouterr().err)


def test_it_takes_the_gpu_when_there_is_one(emulate, monkeypatch, tmp_path):
    """With a small network in ResNet-50's place, so that the emulator takes seconds."""
    emulate()
    layers = flow.nn.AdaptiveAvgPool2d(1), flow.nn.Flatten()
    monkeypatch.setattr(
        models, "resnet50", lambda num_classes, **_: flow.nn.Sequential(*layers, flow.nn.Linear(3, num_classes))
    )
    flags = "--size", 4, "--batch-size", 320, "--epochs", 1, "--save"
    assert "on cuda:0" in run(*flags, tmp_path / "gpu")
    assert "on cpu" in run(*flags, tmp_path / "host", "--device", "cpu")
    on_gpu, on_host = (flow.load(tmp_path / name, map_location="cpu") for name in ("gpu", "host"))
    assert on_gpu["history"]["loss"] == pytest.approx(on_host["history"]["loss"], rel=1e-5)
    assert "Epoch 1/1" in run("--resume", tmp_path / "gpu")


@pytest.mark.parametrize("flags", [["--budget", "60MB"], ["--checkpoint"]])
@pytest.mark.slow
def test_a_budget_and_checkpointing_change_no_bit(flags, tmp_path, no_budget):
    write_idx_folder(tmp_path / "data", {"train": 8, "t10k": 2})
    common = "--data", tmp_path / "data", "--size", 96, "--batch-size", 4, "--epochs", 1, "--save"
    run(*common, tmp_path / "plain")
    output = run(*common, tmp_path / "small", *flags, "--record", tmp_path / "trace.json")
    assert_same_tree(*(training_state(tmp_path / name) for name in ("small", "plain")))
    assert ("Memory: peak" in output) == ("--budget" in flags)
    assert '"cat": "op"' in (tmp_path / "trace.json").read_text()


def test_a_bad_or_too_small_budget_is_refused(no_budget):
    assert "'lots' is not a size" in refusal("--budget", "lots")
    assert "budget" in refusal("--budget", "5MB")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--graph", "--amp", "--budget", "80MB"], ["--amp"]])
def test_mixed_precision_and_a_graph_resume_exactly_and_print_the_scale(flags, tmp_path, monkeypatch, no_budget):
    write_idx_folder(tmp_path / "data", {"train": 10, "t10k": 2})
    common = "--data", tmp_path / "data", *TINY, "--epochs", 2, *flags, "--save"
    assert re.search(r"Epoch 2/2: .*loss scale \d+", run(*common, tmp_path / "unbroken"))
    save = flow.save
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(flow, "save", lambda *arguments: (save(*arguments), signal.raise_signal(signal.SIGINT)))
        run(*common, tmp_path / "broken")
    run("--resume", tmp_path / "broken")
    assert_same_tree(training_state(tmp_path / "broken"), training_state(tmp_path / "unbroken"))


def test_a_graph_predicts_what_eager_mode_does(tmp_path):
    Image.new("RGB", (40, 40), "teal").save(tmp_path / "image.png")
    flow.save(models.resnet50(num_classes=3, zero_init_residual=True).state_dict(), tmp_path / "weights")
    flags = "--pretrained", tmp_path / "weights", "--size", 32, "--predict", tmp_path / "image.png"
    assert run("--graph", *flags) == run(*flags)
