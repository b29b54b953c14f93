"""Plain transformers programs, which know nothing of minitensor: `python hugging_face.py FOLDER PROGRAM...`.

Each works in a folder of its own, and leaves its results there as JSON. Seeds give each library other numbers, so
whatever is compared across them has weights and data from NumPy.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, pipeline

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(61))]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4} | TOKENS
PROMPTS = ["w1 w2 w3 w4 w5", "w9 w8"]
GPU = torch.cuda.is_available()
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def draw(parameters):
    random = np.random.default_rng(0)
    with torch.no_grad():
        for x in parameters:
            noise = random.standard_normal(x.shape, np.float32)
            x.copy_(torch.from_numpy(noise * x.shape[-1] ** -0.5 if x.ndim > 1 else 0.5 + 0.1 * noise))


def publish(model, folder):
    """A folder such as the Hub has, with a tokenizer."""
    draw(model.parameters())
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", **special).save_pretrained(folder)
    return folder


def llama(folder, **options):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, tie_word_embeddings=True, **options)
    return publish(transformers.LlamaForCausalLM(config), folder / "base")


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.arange(3, 11)[None].to(model.device)).logits[0, -1].float().tolist()


def texts(count, seed):
    random = np.random.default_rng(seed)
    return [{"input_ids": random.integers(3, len(WORDS), random.integers(6, 12)).tolist()} for _ in range(count)]


def accuracy(prediction):
    logits, labels = prediction
    return {"accuracy": float((logits[:, :-1].argmax(-1) == labels[:, 1:]).mean())}


def trainer_for(base, folder, lora=False, dropout=0.0, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", lora_dropout=dropout)
        model = peft.get_peft_model(model, config)
        draw(x for name, x in model.named_parameters() if "lora_A" in name)
    usual = {"max_steps": 6, "learning_rate": 3e-3, "warmup_steps": 1, "weight_decay": 0.1, "logging_steps": 1}
    usual |= {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }
    usual |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "disable_tqdm": True, "use_cpu": not GPU}
    return Trainer(
        model,
        TrainingArguments(folder / "run", **usual | options),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=texts(32, seed=1),
        eval_dataset=texts(8, seed=2),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )


def outcome(trainer):
    log, names = trainer.state.log_history, ("loss", "grad_norm", "eval_loss", "eval_accuracy")
    return {name: [row[name] for row in log if name in row] for name in names} | {"logits": logits_of(trainer.model)}


def train(folder, **options):
    trainer = trainer_for(llama(folder), folder, **options)
    trainer.train()
    trainer.save_model(folder / "saved")
    return outcome(trainer)


def resume(folder, **options):
    """From the middle of an epoch, with shuffling and dropout."""
    base, options = (
        llama(folder, attention_dropout=0.1),
        {"train_sampling_strategy": "random", "dropout": 0.1} | options,
    )
    (whole := trainer_for(base, folder / "whole", **options)).train()
    (resumed := trainer_for(base, folder / "resumed", **options)).train(str(folder / "whole/run/checkpoint-3"))
    return {"whole": outcome(whole), "resumed": outcome(resumed)}


PROGRAMS |= {
    "train_full": train,
    "train_lora": functools.partial(train, lora=True),
    "train_bf16": functools.partial(train, bf16=True),
    "train_lora_bf16": functools.partial(train, lora=True, bf16=True, gradient_checkpointing=True),
    "train_checkpointed": functools.partial(train, gradient_checkpointing=True),
    "train_lora_reentrant": functools.partial(
        train, lora=True, gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}
    ),
    "train_with_workers": functools.partial(train, dataloader_num_workers=2, dataloader_persistent_workers=True),
    "train_the_best": functools.partial(train, load_best_model_at_end=True, label_smoothing_factor=0.1),
    "train_adafactor": functools.partial(train, optim="adafactor", lr_scheduler_type="cosine"),
    "resume_full": resume,
    "resume_lora": functools.partial(resume, lora=True, bf16=True, gradient_checkpointing=True),
    "resume_with_workers": functools.partial(resume, dataloader_num_workers=2),
}


@program
def train_briefly(folder):
    """With few shapes, for the emulated GPU."""
    options = {"lora": True, "max_steps": 2, "gradient_accumulation_steps": 1, "warmup_steps": 0, "save_steps": 1}
    trainer = trainer_for(llama(folder), folder, eval_strategy="no", tf32=False if GPU else None, **options)
    trainer.train()
    trainer.train(str(folder / "run/checkpoint-1"))
    assert trainer.model.device.type == ("cuda" if GPU else "cpu")
    prompt = torch.arange(3, 11, device=trainer.model.device)[None]
    return outcome(trainer) | {"written": trainer.model.generate(prompt, max_new_tokens=2).tolist()}


@program
def reopen(folder):
    """The logits of all that was saved by the run beside this one, which has the folder `ours`."""
    found = {}
    for saved in (folder.parent.parent / "ours").glob("*/saved"):
        kind = peft.AutoPeftModelForCausalLM if (saved / "adapter_config.json").exists() else AutoModelForCausalLM
        found[saved.parent.name] = logits_of(kind.from_pretrained(saved))
    return found


@program
def load(folder):
    base = llama(folder)
    model = AutoModelForCausalLM.from_pretrained(base)
    found = {"logits": logits_of(model), "tied": model.lm_head.weight is model.model.embed_tokens.weight}
    model.save_pretrained(folder / "saved", max_shard_size="20KB")
    found["sharded"] = logits_of(AutoModelForCausalLM.from_pretrained(folder / "saved", attn_implementation="eager"))
    found["mapped"] = logits_of(AutoModelForCausalLM.from_pretrained(base, device_map="auto"))
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu"}
    offloading = {"device_map": places | {"model.layers": "disk"}, "offload_folder": folder / "offload"}
    found["offloaded"] = logits_of(AutoModelForCausalLM.from_pretrained(base, **offloading))
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(folder / "half")
    found["config"] = json.loads((folder / "half/config.json").read_text())["dtype"]
    found["dtype"] = str(AutoModelForCausalLM.from_pretrained(folder / "half").dtype)
    found["rounded"] = logits_of(AutoModelForCausalLM.from_pretrained(folder / "half", dtype="float32"))
    model.resize_token_embeddings(len(WORDS) + 4)
    return found | {"resized": logits_of(model)[: len(WORDS)], "footprint": model.get_memory_footprint()}


@program
def adapt(folder):
    base, found = llama(folder), {}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"]
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    draw(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(folder / "saved")
    with model.disable_adapter():
        found["disabled"] = logits_of(model)
    found |= {"logits": logits_of(model), "counts": model.get_nb_trainable_parameters()}
    found["loaded"] = logits_of(AutoModelForCausalLM.from_pretrained(folder / "saved"))
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "saved")
    return found | {"merged": logits_of(model.merge_and_unload())}


@program
def generate(folder):
    base = llama(folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    batch, one = (tokenizer(prompts, padding=True, return_tensors="pt") for prompts in (PROMPTS, PROMPTS[:1]))
    ways = {
        "greedy": {},
        "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[7], [8, 9]]},
        "static": {"cache_implementation": "static", "min_new_tokens": 4},
        "beams": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.2},
        "sampled_from_one": {"do_sample": True, "top_k": 1},
    }
    found = {name: model.generate(**batch, max_new_tokens=8, **way).tolist() for name, way in ways.items()}
    found["assisted"] = model.generate(**one, max_new_tokens=8, prompt_lookup_num_tokens=2).tolist()
    found["speculated"] = model.generate(
        **one, max_new_tokens=4, assistant_model=model, do_sample=True, top_k=1
    ).tolist()
    warped = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.95}
    first = model.generate(**batch, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **warped)
    return found | {"chances": first.scores[0].softmax(-1).tolist()}


@program
def sample(folder):
    model, prompt = AutoModelForCausalLM.from_pretrained(llama(folder)), torch.arange(3, 11)[None]

    def drawn(seed, **options):
        transformers.set_seed(seed)
        return model.generate(prompt, do_sample=True, **options)[:, prompt.shape[1] :].tolist()

    firsts = drawn(0, max_new_tokens=1, num_return_sequences=2000, top_k=0)
    texts = [drawn(seed, max_new_tokens=12, min_new_tokens=12, num_beams=2) for seed in (1, 1, 2)]
    return {"logits": logits_of(model), "firsts": firsts, "texts": texts}


@program
def text_pipelines(folder):
    def bert(kind, name):
        return publish(kind(transformers.BertConfig(**SIZES)), folder / name)

    classifier = bert(transformers.BertForSequenceClassification, "classifier")
    tagger = bert(transformers.BertForTokenClassification, "tagger")
    writer = pipeline("text-generation", llama(folder))
    return {
        "written": writer(PROMPTS, max_new_tokens=5, do_sample=False, batch_size=2),
        "classes": pipeline("text-classification", classifier)(PROMPTS, top_k=None),
        "tags": pipeline("token-classification", tagger)(PROMPTS[0]),
        "features": pipeline("feature-extraction", classifier)(PROMPTS[1]),
    }


@program
def accelerate_a_loop(folder):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(llama(folder)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    rows = torch.from_numpy(np.random.default_rng(0).integers(3, len(WORDS), (16, 8)))
    parts = model, optimizer, torch.utils.data.DataLoader(rows, 4), torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer, loader, schedule = accelerator.prepare(*parts)

    def epoch():
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch, labels=batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            yield accelerator.gather(loss.detach()).item()

    first = list(epoch())
    accelerator.save_state(folder / "state")
    second = list(epoch())
    accelerator.load_state(folder / "state")
    return {"first": first, "second": second, "again": list(epoch())}


def speech():
    """Two seconds of something like a vowel, whose pitch rises."""
    time = np.arange(32000) / 16000
    phase = 2 * np.pi * (110 * time + 20 * time**2)
    return (sum(np.sin(k * phase) / k for k in range(1, 12)) * np.sin(np.pi * time / 2) / 4).astype(np.float32)


@program
def published_text(folder):
    prompt, review = "Monday, Tuesday, Wednesday, Thursday,", "A warm, funny and engaging film."
    writer = pipeline("text-generation", "distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    translator = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    question = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    return {
        "written": writer(prompt, max_new_tokens=3, do_sample=False)[0]["generated_text"],
        "translated": tokenizer.decode(translator.generate(**question, num_beams=2, max_new_tokens=12)[0], True),
        "filled": pipeline("fill-mask", "distilbert/distilbert-base-uncased")("Paris is the [MASK] of France."),
        "mood": pipeline("sentiment-analysis", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")(review),
    }


@program
def published_speech(folder):
    whisper, short = pipeline("automatic-speech-recognition", "openai/whisper-tiny"), {"max_new_tokens": 8}
    features = whisper.feature_extractor(speech(), sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        encoded = whisper.model.get_encoder()(features).last_hidden_state
    return {
        "features": features[0, ::10, :200:20].tolist(),
        "encoded": encoded[0, :100:20, ::48].tolist(),
        "heard": whisper(speech(), generate_kwargs=short | {"num_beams": 1}),
        "timed": whisper(speech(), return_timestamps="word", generate_kwargs=short | {"num_beams": 1}),
        "spelled": pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h")(speech()),
    }


if __name__ == "__main__":
    for name in sys.argv[2:]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps(PROGRAMS[name](folder), default=lambda x: x.item()))
