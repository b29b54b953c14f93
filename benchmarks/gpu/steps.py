"""Whole training steps beside PyTorch's, from the same weights and data."""

import functools

import minitensor as flow
from benchmarks import workloads
from benchmarks.gpu import launches, models, timing
from benchmarks.gpu.peer import ATTENTION_BACKENDS, Peer
from benchmarks.targets import at_least

_COMPARED_STEPS = 3


def _peer_step(peer, training, *, compiles=False, **model_options):
    """Channels-last, with cuDNN's fastest algorithms and a fused optimizer."""
    torch = peer.torch
    with torch.device(peer.device):
        model = training.peer_of(**model_options).to(memory_format=torch.channels_last)
    model.load_state_dict({name: peer.view(x) for name, x in training.model.state_dict().items()})
    inputs = [peer.view(x) for x in training.inputs]
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    options = {"compiled": peer.compiled} if compiles else {}
    step = peer.attention_backends(*ATTENTION_BACKENDS)(
        training.eager_step(torch, model, inputs, fused=True, **options)
    )
    if compiles:
        peer.compile_ahead(step)
    return step


def _losses(step, count=_COMPARED_STEPS):
    return [step().item() for _ in range(count)]


def in_graph(trial, model, batch, form, options):
    """Our Graph beside one form of PyTorch's step, all of which is captured as a CUDA graph."""
    training, peer = model(trial, batch), trial.has_values and Peer(trial)
    graph, each = launches.compile_step(training)
    their_step = peer and _peer_step(peer, training, **options)
    trial.take_turn()
    ours = timing.Work(functools.partial(graph, *training.inputs))
    our_losses = _losses(ours.enqueue)
    if not peer:
        return
    their_losses = _losses(their_step, _COMPARED_STEPS - 1)
    peer.torch.cuda.empty_cache()
    theirs = peer.captured(their_step)
    their_losses += _losses(theirs.enqueue, 1)
    our_seconds, their_seconds = timing.race(trial, ours, theirs, rounds=5, round_seconds=0.05)
    row = {"PyTorch's form": form, "minitensor": round(our_seconds * 1e3, 2), "PyTorch": round(their_seconds * 1e3, 2)}
    row |= {"Ratio": at_least(their_seconds / our_seconds, 1)}
    row |= {"Third loss": f"{our_losses[-1]:.4f}, {their_losses[-1]:.4f}"}
    kernels = ", ".join(sorted({launch.grid.kernel.family.removeprefix("cuda.") for launch in each}))
    trial.report(f"{training.title}, in a Graph, ms (1.0x)", row | {"Kernels": kernels})
    models.check_losses(our_losses, their_losses)


def eager(trial, batch, half, target):
    """With no CUDA graph on either side, so the host's time counts."""
    training, peer = models.resnet50(trial, batch, half), trial.has_values and Peer(trial)
    their_step = peer and _peer_step(peer, training)
    trial.take_turn()
    our_losses = _losses(our_step := training.eager_step(flow, training.model, training.inputs))
    if not peer:
        return
    their_losses = _losses(their_step)
    ours, theirs = timing.race(trial, timing.Work(our_step), timing.Work(their_step, api=peer.torch), rounds=5)
    row = {"Step": training.title, "minitensor": round(ours * 1e3, 1), "PyTorch": round(theirs * 1e3, 1)}
    trial.report("Eager steps, ms", row | {"Target": f"{target}x", "Ratio": at_least(theirs / ours, target)})
    models.check_losses(our_losses, their_losses)


def _on_device(trial, where):
    """An eager ResNet-50 step's losses, its seconds and its peak of memory."""
    flow.manual_seed(0)
    training = models.resnet50(trial, 64)
    step = training.eager_step(flow, training.model.to(where), [x.to(where) for x in training.inputs])
    del training
    with trial.turn():
        flow.cuda.reset_peak_memory_stats()
        losses = _losses(step)
        return losses, *timing.race(trial, timing.Work(step), rounds=3), flow.cuda.max_memory_allocated()


def under_budgets(trial):
    expected, plain_seconds, peak = _on_device(trial, "cuda")
    for share in trial.size((1 / 2, 1 / 3), (2,)):  # a small step is all weights, which no budget shrinks
        flow.remat.set_budget(int(share * peak))
        flow.remat.reset_stats()
        losses, seconds, _ = _on_device(trial, "cuda+remat")
        row = {"Budget": f"{share:.2f} of {peak >> 20} MiB", "Extra time": f"{seconds / plain_seconds - 1:.1%}"}
        trial.report("ResNet-50 at batch 64 under a budget", row | {"Spills": flow.remat.stats().spills})
        assert losses == expected or not trial.has_values, f"the losses are {losses}, and with no budget {expected}"


def _whole_model(trial, **options):
    """The GPT's first losses, and the seconds of its step."""
    full = {"layers": 12, "width": 768, "words": 8192, "batch": 8, "length": 256}
    sizes = trial.size(full, {"layers": 2, "width": 64, "words": 128, "batch": 1, "length": 16})
    step = workloads.whole_model_step(workloads.Framework("minitensor"), sizes | options | {"device": "cuda"})
    with trial.turn():
        losses = [step()["losses"][-1] for _ in range(_COMPARED_STEPS)]
        before = flow.remat.stats()
        step()
        after = flow.remat.stats()
        (seconds,) = timing.race(trial, timing.Work(step), rounds=3)
    return losses, seconds, after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written


def whole_model(trial, in_graph):
    """In a quarter of its weights, gradients and state. The plain run comes first, as a device keeps its budget."""
    budget = trial.size(350 << 20, 440 << 10)
    expected, plain_seconds, *_ = _whole_model(trial, in_graph=in_graph)
    losses, seconds, read, written = _whole_model(trial, in_graph=in_graph, budget=budget)
    row = {"Form": "Graph" if in_graph else "eager", "Plain": round(plain_seconds * 1e3, 1)}
    row |= {"Budgeted": round(seconds * 1e3, 1), "Ratio": f"{seconds / plain_seconds:.2f}x"}
    trial.report("A GPT of 92M parameters in 350 MiB, ms", row | {"MiB read": read >> 20, "MiB written": written >> 20})
    assert read and written, "nothing left the GPU"
    assert losses == expected or not trial.has_values, f"the losses are {losses}, and with no budget {expected}"
