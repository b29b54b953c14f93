"""Train ResNet-50, fine-tune it, or name what is in a photograph.

python examples/resnet50.py
python examples/resnet50.py --size 224 --budget 1GB --record memory.png
python examples/resnet50.py --graph --amp
python examples/resnet50.py --data photos --pretrained timm/resnet50.a1_in1k --save mine.safetensors
python examples/resnet50.py --pretrained mine.safetensors --predict cat.jpg
python -m minitensor.distributed.launch --nproc_per_node 2 examples/resnet50.py --data photos --workers 4
"""

import argparse
import dataclasses
import functools
import math
import os
import signal
import sys
import textwrap
from statistics import fmean
from typing import Any

import minitensor as flow
from minitensor import distributed, nn
from minitensor.amp import GradScaler
from minitensor.optim.lr_scheduler import LRScheduler
from minitensor.serialization import LoadError
from minitensor.utils.checkpoint import checkpoint
from minitensor.utils.data import DataLoader
from minitensor.utils.memory import Recorder
from minitensor.vision import Preprocessing, load_image, models, plots
from minitensor.vision.pretrained import load_pretrained
from minitensor.vision.scripting import (
    Stopped,
    batches_until_stopped,
    check_outputs,
    choose_device,
    postponing_stops,
    say,
    stop_if_asked,
)
from minitensor.vision.tasks import Task, open_task
from minitensor.vision.training import Step, evaluate, finite, make_loaders, make_optimizer, train_epoch

# The flags that shape a run, with their defaults. A checkpoint keeps them, and --resume holds to them.
SETTINGS: dict[str, Any] = {"pretrained": None, "size": None, "batch_size": 32, "epochs": 5, "lr": 0.02, "seed": 0}
SETTINGS |= {"graph": False, "amp": None}
RANK, RANKS = flow.env.get_rank(), flow.env.get_world_size()


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", metavar="FOLDER", help="an image folder or a folder of IDX files (default: generated images)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--graph", action="store_true", default=None, help="compile each step into an nn.Graph")
    add("--amp", nargs="?", const="float16", choices=["float16", "bfloat16"], help="mixed precision, with a loss scale")
    add(
        "--budget",
        metavar="SIZE",
        help="keep the device's memory within a size such as 600MB, or auto. The bits are the same",
    )
    add("--checkpoint", action="store_true", default=None, help="save memory by running each block again in backward")
    add("--pretrained", metavar="SOURCE", help="start from a file of weights or a Hugging Face name")
    add("--size", type=int, help="side of the images in pixels (default: what suits the data or the weights)")
    add("--batch-size", type=int, help=f"images in a step, over all ranks (default: {SETTINGS['batch_size']})")
    add("--workers", type=int, help="processes that load images, for each rank (default: none)")
    add("--epochs", type=int, help=f"passes over the data (default: {SETTINGS['epochs']})")
    add("--lr", type=float, help=f"peak learning rate (default: {SETTINGS['lr']})")
    add("--seed", type=int, help=f"for the weights, the order and the augmentation (default: {SETTINGS['seed']})")
    add("--save", metavar="FILE", help="write a checkpoint each epoch, and at Ctrl-C or SIGTERM (default: --resume)")
    add("--save-every", type=int, metavar="STEPS", help="write it this often as well")
    add("--resume", metavar="FILE", help="go on from a checkpoint, with its settings")
    add("--plot", metavar="FILE", help="draw the loss and the accuracy after each epoch")
    add("--record", metavar="FILE", help="draw the memory of the first step, or as .json write its Chrome trace")
    add("--predict", metavar="IMAGE", nargs="+", help="print the top five classes of --pretrained, and do not train")
    return parser.parse_args(argv)


def check_arguments(args: argparse.Namespace) -> None:
    """Fail now on what would otherwise fail after an epoch."""
    given = {name for name, value in vars(args).items() if value is not None}
    if empty := [name for name in given if getattr(args, name) == ""]:
        raise ValueError(f"--{empty[0]} is empty")
    if args.predict and given - {"size", "device", "budget", "graph", "amp"} != {"predict", "pretrained"}:
        raise ValueError("--predict needs --pretrained, and takes only --size, --device, --budget, --graph and --amp")
    if args.save_every and not (args.save or args.resume):
        raise ValueError("--save-every needs --save")
    for name, least in {"size": 1, "batch_size": 2, "workers": 0, "epochs": 1, "lr": 0, "save_every": 1}.items():
        if name in given and not least <= getattr(args, name) < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be finite and at least {least}: {getattr(args, name)}")
    check_outputs([path for path in (args.save or args.resume, args.plot, args.record) if path])
    if args.plot:
        plots.plot_format(args.plot)
    if args.record and not args.record.endswith(".json"):
        plots.plot_format(args.record)


def complete_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Fill in the flags that were left out, from the defaults or from the run to resume. Return that run, if any."""
    saved = flow.load(args.resume, map_location="cpu", mmap=True) if args.resume else {}
    if args.resume and not (isinstance(saved, dict) and "settings" in saved):
        raise ValueError(f"{args.resume} is not a checkpoint of this script; to start from weights, use --pretrained")
    for name, value in (SETTINGS | saved.get("settings", {})).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
        elif saved and getattr(args, name) != value:
            raise ValueError(f"{args.resume} ran with --{name.replace('_', '-')} {value}, not {getattr(args, name)}")
    args.data, args.save = args.data or saved.get("data"), args.save or args.resume
    if args.batch_size % RANKS or args.batch_size < 2 * RANKS:  # batch norm needs two images
        raise ValueError(f"--batch-size {args.batch_size} does not give {RANKS} ranks equal shares of two or more")
    if saved and len(saved["loaders"]) != RANKS:
        raise ValueError(f"{args.resume} was saved with a world size of {len(saved['loaders'])}, not {RANKS}")
    if args.graph and args.record:
        raise ValueError("--record watches each op, and a Graph runs them all in one call")
    return saved


def make_model(args: argparse.Namespace, task: Task, saved: dict[str, Any]) -> tuple[models.ResNet, Preprocessing]:
    model = models.resnet50(num_classes=len(task.classes), zero_init_residual=True)
    for block in model.modules():
        if args.checkpoint and isinstance(block, models.Bottleneck):
            block.forward = functools.partial(checkpoint, block.forward)  # type: ignore[method-assign]
    if saved:
        model.load_state_dict(saved["model"])
        return model, Preprocessing(**saved["preprocessing"])
    if not args.pretrained:
        return model, Preprocessing()
    pretrained = load_pretrained(args.pretrained)
    keep_head = pretrained.head_fits(task.classes)
    pretrained.load_into(model, head=keep_head)
    say(f"Fine-tuning {args.pretrained}, with {'its own' if keep_head else 'a new'} head")
    return model, pretrained.preprocessing


def mixed_precision(args: argparse.Namespace) -> flow.autocast:
    return flow.autocast(args.device.type, getattr(flow, args.amp or "float16"), enabled=bool(args.amp))


class Compiled(nn.Graph):
    """The model's logits. A last batch may be smaller than the others, and gets a plan of its own."""

    @nn.Graph.with_dynamic_input_shape()
    def __init__(self, model: nn.Module, args: argparse.Namespace) -> None:
        super().__init__()
        self.model = model
        self.config.enable_amp(bool(args.amp), dtype=getattr(flow, args.amp or "float16"))

    def build(self, images: flow.Tensor, labels: flow.Tensor | None = None) -> flow.Tensor:
        """With labels, a whole training step: the Graph does the update and steps the schedule."""
        if labels is None:
            return self.model(images)
        loss = nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        return loss


def make_steps(
    args: argparse.Namespace, model: nn.Module, schedule: LRScheduler, scaler: GradScaler
) -> tuple[Step, Step]:
    """A function from images and labels to their loss, which trains, and one from images to logits."""
    optimizer, shared = schedule.optimizer, nn.parallel.DistributedDataParallel(model)
    if args.graph:
        training, inference = Compiled(shared, args), Compiled(model, args)
        training.add_optimizer(optimizer, lr_sch=schedule)
        training.set_grad_scaler(scaler)
        inference.share_from(training)  # one arena for the two
        return training, inference

    def step(images: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        if RANK == 0 and (path := vars(args).pop("record", None)):
            with Recorder(model, optimizer) as recorder:
                loss = step(images, labels)
            (recorder.export_chrome_trace if path.endswith(".json") else recorder.plot)(path)
            return loss
        optimizer.zero_grad()
        with mixed_precision(args):
            loss = nn.functional.cross_entropy(shared(images), labels)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:  # or else the gradients overflowed, and the step was skipped
            schedule.step()
        return loss

    return step, mixed_precision(args)(model.forward)


def write_checkpoint(path: str, description: dict[str, Any], parts: dict[str, Any], loader: DataLoader) -> None:
    """The ranks differ only in their loaders, so rank 0 writes for all."""
    for weight in parts["model"].parameters():
        finite(weight, "weights")
    distributed.all_gather_object(loaders := [None] * RANKS, loader.state_dict())
    if RANK == 0:
        flow.save(description | {name: part.state_dict() for name, part in parts.items()} | {"loaders": loaders}, path)
    distributed.barrier()  # a rank that left now would end the job, and the writing with it


def train(args: argparse.Namespace) -> None:
    saved = complete_arguments(args)
    task = open_task(args.data)  # first, or a budget would fetch a whole data set for each sample
    args.device = choose_device(args.device, args.budget)
    if saved and saved["fingerprint"] != task.fingerprint:
        raise ValueError(f"{args.resume} was trained on other data than {task}")
    flow.manual_seed(args.seed + RANK)  # for the augmentation. All take rank 0's weights
    model, preprocessing = make_model(args, task, saved)
    model.to(args.device)
    preprocessing = task.prepare(preprocessing, args.size)
    args.size = preprocessing.size
    say(f"Training ResNet-50 at {args.size} px on {task}, on {args.device}" + f", with {RANKS} ranks" * (RANKS > 1))

    train_loader, held_out_loader = make_loaders(task, args.batch_size, args.workers or 0, args.seed)
    optimizer, schedule = make_optimizer(model, args.lr, steps=args.epochs * len(train_loader))
    scaler = GradScaler(enabled=bool(args.amp))
    step, logits_of = make_steps(args, model.eval(), schedule, scaler)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}

    if saved:
        for name in ("scaler", "optimizer", "schedule"):
            parts[name].load_state_dict(saved[name])
        train_loader.load_state_dict(saved["loaders"][RANK])
    history = saved.get("history") or {"loss": [], "accuracy": [evaluate(logits_of, held_out_loader, args.device)]}
    del saved  # and with it a second copy of the weights
    description = {
        "classes": task.classes,
        "preprocessing": dataclasses.asdict(preprocessing),
        "history": history,
        "settings": {name: getattr(args, name) for name in SETTINGS},
        "data": args.data and os.path.abspath(args.data),
        "fingerprint": task.fingerprint,
    }
    save = functools.partial(write_checkpoint, args.save, description, parts, train_loader)
    done = len(history["accuracy"]) - 1
    say(f"Epoch {done}/{args.epochs}: held-out accuracy {history['accuracy'][-1]:.1%}")
    if args.plot and done and RANK == 0:
        plots.plot_curves(args.plot, **history)

    losses, steps = history["loss"], len(train_loader)
    with postponing_stops(bool(args.save)) as received:
        for epoch in range(done + 1, args.epochs + 1):
            title = f"Epoch {epoch}/{args.epochs}"
            train_loader.sampler.set_epoch(epoch)  # type: ignore[union-attr]
            model.train()
            bar = {"desc": title, "total": steps, "initial": len(losses) - (epoch - 1) * steps}
            for loss in train_epoch(step, batches_until_stopped(train_loader, received), args.device, **bar):
                losses.append(loss)
                stop_if_asked(received, first=save)
                # Also before evaluating, which may fail or be cut short.
                if args.save and (len(losses) == epoch * steps or len(losses) % (args.save_every or math.inf) == 0):
                    save()
            # A whole epoch has just been saved. Saved again now, its loader would resume with a new one.
            stop_if_asked(received, first=save if len(losses) < epoch * steps else None)
            model.eval()
            history["accuracy"].append(evaluate(logits_of, held_out_loader, args.device))
            if args.save:
                save()
            summary = f"{title}: held-out accuracy {history['accuracy'][-1]:.1%}, loss {fmean(losses[-steps:]):.3f}"
            say(summary + f", loss scale {scaler.get_scale():g}" * bool(args.amp))
            if args.budget:
                say(f"Memory: {flow.remat.stats()}")
            if args.plot and RANK == 0:
                plots.plot_curves(args.plot, **history)
            stop_if_asked(received)


@flow.no_grad()
def predict(args: argparse.Namespace) -> None:
    args.device = choose_device(args.device, args.budget)
    pretrained = load_pretrained(args.pretrained)
    model = models.resnet50(num_classes=pretrained.num_classes).eval()
    pretrained.load_into(model)
    model.to(args.device)
    logits_of = Compiled(model, args) if args.graph else mixed_precision(args)(model.forward)
    names = pretrained.class_names()
    size = args.size or pretrained.preprocessing.size
    transform = dataclasses.replace(pretrained.preprocessing, size=size).transform()
    for path in args.predict:
        logits = finite(logits_of(transform(load_image(path)).unsqueeze(0).to(args.device)))[0].float()
        best = logits.softmax(dim=0).topk(min(5, len(names)))
        print(path)
        for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            print(f"  {probability:6.1%}  {names[label]}")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        distributed.init_process_group()
        check_arguments(args)
        if not args.predict:
            train(args)
        elif RANK == 0:
            predict(args)
    except (OSError, ValueError, ImportError, LoadError, flow.OutOfMemoryError, nn.graph.TraceError) as error:
        sys.exit(f"error: {textwrap.shorten(str(error), 500)}")
    except KeyboardInterrupt as stop:
        if RANK == 0:
            print("Interrupted", file=sys.stderr)
        sys.exit(128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT))
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


if __name__ == "__main__":
    main()
