"""Runs `examples/finetune.py` as a side: its Trainer waits between steps for the next request."""

import hashlib
import json
import sys
import time

import numpy as np
import torch
from transformers import TrainerCallback

from benchmarks.sides import peak_resident_bytes
from examples import finetune


def digest(model):
    found = hashlib.sha256()
    for weight in model.parameters():
        found.update(weight.detach().clone().numpy())
    return found.hexdigest()


def start_alike(model):
    """The libraries draw different numbers, so the adapters' first values come from NumPy."""
    draws = np.random.default_rng(0)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.detach().copy_(torch.from_numpy(draws.uniform(-1, 1, weight.shape) / weight.shape[1] ** 0.5))


class Turns(TrainerCallback):
    def __init__(self, answers):
        self._answers, self._losses, self._start = answers, [], None

    def _answer(self, answer):
        print(json.dumps(answer), file=self._answers, flush=True)

    def _wait_for_turn(self, control, model):
        for line in sys.stdin:
            command = json.loads(line)[0]
            if command == "step":
                self._start = time.perf_counter()
                return
            control.should_save |= command == "checkpoint"  # which is written before the next step
            self._answer(digest(model) if command == "digest" else [peak_resident_bytes()])
        sys.exit()

    def on_train_begin(self, args, state, control, model, **others):
        self._wait_for_turn(control, model)

    def on_log(self, args, state, control, logs, model, **others):
        self._losses.append(logs["loss"])
        self._answer([[time.perf_counter() - self._start], self._losses])
        self._wait_for_turn(control, model)


if __name__ == "__main__":
    turns, sys.stdout = Turns(sys.stdout), sys.stderr
    trainer = finetune.make_trainer(arguments := finetune.parse_arguments())
    start_alike(trainer.model)
    trainer.add_callback(turns)
    trainer.train(resume_from_checkpoint=arguments.resume)
