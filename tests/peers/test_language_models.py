"""examples/chat.py against transformers, and transformers and peft on quantised weights."""

import itertools

import pytest
import torch

from examples import chat
from tests.peers.aliased import fetch, needs, results_of

pytestmark = needs("transformers", "peft")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_tokens(source, prompt, count):
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[0, len(prompt) :].tolist()
    ours = chat.generate(chat.Decoder(chat.load_model(str(source)), 128), prompt)
    assert list(itertools.islice(ours, count)) == expected and len(set(expected)) > count // 3


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_greedy_tokens_of_a_random_llama(is_tied, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
    options = {"tie_word_embeddings": is_tied, "rope_theta": 500.0, "initializer_range": 0.4, "eos_token_id": None}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes, **options)).save_pretrained(tmp_path)
    assert_same_tokens(tmp_path, [5, 9, 33, 4, 60, 7], 24)


@pytest.mark.slow
def test_the_greedy_tokens_of_smollm2():
    fetch(SMOL)
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(chat.fetch(SMOL, "tokenizer.json"))
    assert_same_tokens(SMOL, tokenizer.encode(chat.TYPICAL).ids, 24)


QUANTIZED = """
    import peft, safetensors.torch, torch
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, T5Config, T5ForConditionalGeneration
    from torch.nn.utils import dequantize_, quantize_

    def error_of(found, expected):
        return ((found - expected).std() / expected.std()).item()

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes))
    tokens, results = torch.arange(3, 35).view(2, 16), {}
    exact = model(tokens).logits
    logits = quantize_(model, 4, calibrate=lambda: model(tokens))(tokens).logits
    results["error"] = error_of(logits, exact)
    results["generated"] = tuple(model.generate(tokens, min_new_tokens=3, max_new_tokens=3).shape)

    model.save_pretrained("saved")
    again = quantize_(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("saved")), 4)
    safetensors.torch.load_model(again, "saved/model.safetensors")
    results["reloaded"] = torch.equal(again(tokens).logits, logits)

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer, results["losses"] = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(8):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step(), optimizer.zero_grad(), results["losses"].append(loss.item())
    logits = model(tokens).logits
    model.save_pretrained("adapter")
    results["adapter"] = torch.equal(peft.PeftModel.from_pretrained(again, "adapter")(tokens).logits, logits)
    try:
        model.merge_adapter()
    except RuntimeError:
        results["merged"] = error_of(dequantize_(model).merge_and_unload()(tokens).logits, logits)

    t5 = T5ForConditionalGeneration(T5Config(vocab_size=99, d_model=64, num_layers=1, decoder_start_token_id=0))
    exact = t5.eval()(tokens, labels=tokens).logits
    results["t5"] = error_of(quantize_(t5)(tokens, labels=tokens).logits, exact)
"""


def test_transformers_and_peft_on_quantized_weights(tmp_path):
    results = results_of(QUANTIZED, tmp_path)
    assert 0 < results["error"] < 0.1 and 0 < results["t5"] < 0.02 and results["generated"] == (2, 19)
    assert results["reloaded"] and results["adapter"] and results["merged"] < 1e-3
    assert results["losses"][-1] < results["losses"][0] - 0.3
