"""Weights, gradients and optimizer state keep to the budget too, and an unchanged program gets the same bits."""

import io
import itertools
import os
import re
import time
from functools import partial

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.memory import spill_file
from minitensor.remat import reset_stats, set_budget, stats
from minitensor.vm import runtime
from minitensor.vm.remat.transfers import Transfers
from tests.support import bits, budgeted

pytestmark = pytest.mark.usefixtures("without_gc", "no_budget")

WIDTH = 96
WEIGHT = 4 * WIDTH * WIDTH


def mlp(device, layers=12):
    flow.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(layers))).to(device)


def step(model, optimizer, rows=32):
    optimizer.zero_grad()
    loss = model(flow.randn(rows, WIDTH).to(next(model.parameters()).device)).pow(2).mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()
    return loss.item()


def train_save_and_resume(device, steps):
    model = mlp(device)
    optimizer = flow.optim.AdamW(model.parameters())
    losses = [step(model, optimizer) for _ in range(steps)]
    flow.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO())
    model = mlp(device)
    optimizer, saved = flow.optim.AdamW(model.parameters()), flow.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    losses += [step(model, optimizer) for _ in range(2)]
    with flow.no_grad():
        return losses, bits([model(flow.ones(8, WIDTH).to(device)), *model.parameters()])


def test_ten_steps_a_save_a_load_and_more_steps_give_the_same_bits(plain):
    steps = 10 if plain.type == "cpu" else 2
    expected = train_save_and_resume(plain, steps)
    with budgeted(None, [plain]):
        assert train_save_and_resume(plain, steps) == expected
        unbounded = stats(plain)
        assert unbounded.floor < unbounded.peak / 5 and not unbounded.bytes_written
        for budget in (unbounded.floor, unbounded.peak // 4):
            set_budget(budget, [plain])
            reset_stats()
            assert train_save_and_resume(plain, steps) == expected
            after = stats(plain)
            assert after.peak <= budget and after.bytes_read and after.bytes_written
            assert (after.floor, after.live, after.stored, after.recipes) == (unbounded.floor, 0, 0, 0)


def test_the_floor_is_the_largest_call(remat):
    set_budget(3 * 65536)
    tensors = [flow.full([16384], float(n)).to(remat) for n in range(20)]
    with flow.no_grad():
        assert [(a + b)[-1].item() for a, b in itertools.pairwise(tensors)] == list(range(1, 39, 2))
    assert stats().floor == stats().peak == 3 * 65536


def test_frozen_weights_are_written_once(remat):
    set_budget(12 * WEIGHT)
    model = mlp(remat, 24).requires_grad_(False)
    model[0][0].bias.requires_grad_()
    optimizer, written = flow.optim.SGD([model[0][0].bias], lr=0.1), []
    for _ in range(4):
        step(model, optimizer, rows=4)
        written.append(stats().bytes_written)
    assert written[1] == written[3] <= 24 * WEIGHT < stats().bytes_read / 3


@pytest.fixture
def transfers(monkeypatch):
    """Each read and write in turn, and whether it was under way during a launch before it was waited for."""
    log = {"read": [], "write": []}

    def spy_on(kind, start):
        def started(self, value, is_early):
            start(self, value, is_early)
            log[kind].append([value, False])

        monkeypatch.setattr(Transfers, kind, started)

    def on_launch(call, is_replay):
        for executor in runtime.remat_executors():
            pending = executor.residents.transfers
            for kind, under_way in (("read", pending.reading), ("write", pending.writing)):
                for entry in log[kind][-64:]:
                    entry[1] |= entry[0] in under_way

    spy_on("read", Transfers.read), spy_on("write", Transfers.write)
    monkeypatch.setattr(runtime.cpu_executor, "watcher", on_launch)
    return log


@pytest.mark.parametrize("rows", [[32] * 5, [32, 24, 40, 28, 36]])
def test_once_a_step_has_been_seen_its_transfers_run_beside_the_kernels(rows, transfers):
    set_budget(40 * WEIGHT)
    model = mlp("cpu+remat", 48)
    optimizer = flow.optim.AdamW(model.parameters())
    for count in rows:
        transfers["read"].clear(), transfers["write"].clear()
        step(model, optimizer, count)
    for kind, log in transfers.items():
        assert sum(is_hidden for _, is_hidden in log) > 0.85 * len(log) > 100, kind


def test_a_cycle_that_does_not_fit_keeps_most_of_what_does():
    """Going by age alone would read every weight again in each pass."""
    set_budget(32 * WEIGHT)
    model, x = mlp("cpu+remat", 40), flow.ones(1, WIDTH, device="cpu+remat")
    with flow.no_grad():
        for _ in range(4):
            reset_stats()
            model(x)
    assert 8 * WEIGHT <= stats().bytes_read <= 16 * WEIGHT


def test_choices_do_not_depend_on_how_long_transfers_take(monkeypatch):
    def counts():
        with monkeypatch.context() as patch:
            patch.setattr(runtime, "_remat_executors", {})
            runtime.prepared.clear()
            train_save_and_resume("cpu+remat", 1)
            return stats().evictions, stats().spills, stats().bytes_read, stats().bytes_written, stats().extra_seconds

    set_budget(16 * WEIGHT)
    try:
        expected, write = counts(), os.pwrite
        monkeypatch.setattr(os, "pwrite", lambda *arguments: time.sleep(0.001) or write(*arguments))
        assert counts() == expected
    finally:
        runtime.prepared.clear()


def test_loading_into_a_model_moves_no_bytes_of_what_is_left_in_its_file(remat, tmp_path):
    set_budget(8 * WEIGHT)
    flow.save(mlp("cpu").state_dict(), tmp_path / "weights")
    model = mlp("cpu")
    nn.init.zeros_(model[0][0].weight)
    model, saved = model.to(remat), flow.load(tmp_path / "weights", map_location=remat, mmap=True)
    reset_stats()
    model.load_state_dict(saved)
    assert stats().bytes_read == stats().bytes_written == 0
    assert bits(model.parameters()) == bits(mlp("cpu").parameters())


def test_a_loop_keeps_its_spill_file_while_nothing_lies_in_it(fresh_spill):
    def open_files():
        return len(spill_file._files.current)

    flow.remat.evict(kept := flow.ones(WIDTH, WIDTH).to("cpu+remat"))
    kept.add_(1)
    assert (stats().stored, open_files()) == (0, 1)
    del kept
    assert (stats().live, open_files()) == (0, 0)


# Failures


def until_it_works(action):
    for _ in range(3):
        try:
            return action()
        except OSError as error:
            assert "disk" in str(error) or "temporary" in str(error) or "spill" in str(error)
    raise AssertionError("the error outlasted its cause")


def careful_training(device):
    """After an error it repeats the part of the step that failed."""
    model = mlp("cpu", 3)
    until_it_works(lambda: model.to(device))
    optimizer, x = flow.optim.Adam(model.parameters()), until_it_works(lambda: flow.ones(96, WIDTH).to(device))

    def gradients():
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()

    for _ in range(2):
        until_it_works(gradients)
        until_it_works(optimizer.step)
    return until_it_works(lambda: bits(model.parameters()))


@pytest.mark.parametrize("function", ["pwrite", "preadv"])
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_each_transfer_fails_in_turn_and_nothing_is_lost(function, stride, monkeypatch):
    expected, real = careful_training("cpu"), getattr(os, function)
    careful_training("cpu+remat")
    set_budget(stats().floor)

    def failing(*arguments):
        # Twice, since the caller repeats what has failed on the thread.
        return os.write(-1, b"") if next(calls) - first in (0, 1) else real(*arguments)

    monkeypatch.setattr(os, function, failing)
    for first in itertools.count(0, stride):
        calls = itertools.count()
        assert careful_training("cpu+remat") == expected
        assert (stats().live, stats().stored) == (0, 0)
        if next(calls) <= first:
            break
    assert first > 20


@pytest.mark.parametrize("function", ["pwrite", "preadv"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_converting_and_loading_a_module_finish_when_they_are_repeated(function, has_hook, monkeypatch):
    state, real, failures = {key: x + 1 for key, x in mlp("cpu", 4).state_dict().items()}, getattr(os, function), 0
    expected = bits(x.double() for x in state.values())
    state = {key: x.to("cpu+remat") for key, x in state.items()}
    set_budget(4 * WEIGHT)

    def failing(*arguments):
        return os.write(-1, b"") if next(calls) >= first else real(*arguments)

    for first in itertools.count(0, 2):
        model, calls = mlp("cpu", 4), itertools.count()
        if has_hook:
            model.register_load_state_dict_post_hook(lambda module, keys: None)
        for action in (partial(model.to, "cpu+remat"), model.double, partial(model.load_state_dict, state)):
            try:
                with monkeypatch.context() as patch:
                    patch.setattr(os, function, failing)
                    action()
            except OSError:
                action()
                failures += 1
        assert bits(model.parameters()) == expected
        if next(calls) <= first:
            break
    assert failures > 4


def test_with_no_disk_a_budget_that_replays_can_meet_still_works(monkeypatch):
    def gradient(device):
        x = weight = flow.full([1024, 1024], 1e-3).to(device).requires_grad_()
        for _ in range(6):
            x = x @ weight
        x.sum().backward()
        return bits([weight.grad])

    expected = gradient("cpu")
    set_budget("32MB")
    assert gradient("cpu+remat") == expected and stats().bytes_written
    monkeypatch.setattr(os, "pwrite", lambda *_: os.write(-1, b""))
    assert gradient("cpu+remat") == expected


# An error is an answer


class Model(nn.Module):
    def __init__(self, width, words):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def train_model(width, words, tokens):
    model = Model(width, words)
    optimizer, batch = flow.optim.AdamW(model.parameters()), flow.randint(words, (tokens,))
    nn.functional.cross_entropy(model(batch), batch).backward()
    optimizer.step()


@pytest.mark.parametrize("sizes", [(16, 32, 8), (32, 64, 32768), (512, 16384, 16), (64, 4096, 2048)])
def test_following_the_errors_number_takes_three_tries_at_most(sizes):
    budget = 1024
    for _ in range(3):
        with budgeted(budget):
            try:
                return train_model(*sizes)
            except flow.OutOfMemoryError as error:
                budget = int(re.search(r"(\d+) bytes", str(error))[1])
    pytest.fail(f"it still asks for {budget} bytes")


def test_the_error_names_the_op_the_module_the_line_and_what_holds_the_memory():
    with budgeted("4MB"):
        model, array = Model(32, 64), flow.ones(1 << 18).numpy()
        with pytest.raises(flow.OutOfMemoryError) as caught:
            model(flow.zeros(8192, dtype=flow.int64))
        first, line, sizes, _ = str(caught.value).splitlines()
        del model, array, caught
    assert re.fullmatch(r"cpu is out of memory: linear in Model\.layers\.0 needs .* the budget is 4.00 MiB\.", first)
    assert line.endswith("in forward: return self.head(self.layers(self.embedding(tokens)))")
    assert "its outputs 4.00 MiB" in sizes and "other libraries can see hold 1.00 MiB" in sizes


def test_the_error_of_an_update_names_the_weights_module():
    with budgeted("3MB"):
        model = Model(64, 4096)
        model.head.weight.grad = flow.ones(4096, 64)
        with pytest.raises(flow.OutOfMemoryError, match=r"adam\w* in Model\.head needs"):
            flow.optim.Adam(model.parameters()).step()
        del model
