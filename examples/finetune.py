"""Fine-tune a language model with transformers' Trainer. This is a plain PyTorch script, for either library.

python examples/finetune.py
python -m minitensor --budget 600MB examples/finetune.py
python -m minitensor --budget 500MB examples/finetune.py --lora
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from, in place of Python's language reference")
    parser.add_argument("--lora", action="store_true", help="train adapters, and leave the weights as they are")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in each sample")
    parser.add_argument("--output", default="finetuned", help="the folder for the model and its checkpoints")
    parser.add_argument("--save-steps", type=int, default=0, help="steps between checkpoints; 0 is none")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="a checkpoint's folder to carry on from")
    return parser.parse_args(argv)


def make_trainer(args: argparse.Namespace) -> Trainer:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines = (args.text.read_text("utf-8") if args.text else "\n".join(topics.values())).splitlines(keepends=True)
    tokens = [token for line in lines for token in tokenizer.encode(line, add_special_tokens=False)]
    windows = [tokens[end - args.length : end] for end in range(args.length, len(tokens) + 1, args.length)]
    if not windows:
        raise SystemExit(f"the text has {len(tokens)} tokens, and a sample takes {args.length}")
    random.shuffle(windows)  # here, so that either library sees them in the same order

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=1e-3 if args.lora else 1e-4,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="steps" if args.save_steps else "no",
        save_steps=args.save_steps,
        dataloader_pin_memory=False,
    )
    samples = [{"input_ids": window, "labels": window} for window in windows]
    return Trainer(model, settings, default_data_collator, samples, processing_class=tokenizer)


if __name__ == "__main__":
    arguments = parse_arguments()
    trainer = make_trainer(arguments)
    trainer.train(resume_from_checkpoint=arguments.resume)
    trainer.save_model()
