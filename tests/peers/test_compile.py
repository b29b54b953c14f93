"""transformers' own uses of `torch.compile`, under the alias."""

import pytest

from tests.peers.aliased import needs, results_of

pytestmark = needs("transformers", "accelerate")

PROGRAM = """
    import warnings

    import torch
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    from minitensor.graph.compiled.function import sessions

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))

    def replays():
        found = [plan.hits for session in sessions for plan in session.root.plans.all()]
        torch.compiler.reset()
        return found

    def train(**options):
        options |= {"per_device_train_batch_size": 4, "report_to": [], "use_cpu": True, "save_strategy": "no"}
        data = [{"input_ids": x, "labels": x, "attention_mask": torch.ones_like(x)} for x in tokens]
        trainer = Trainer(llama(), TrainingArguments("run", num_train_epochs=2, **options), train_dataset=data)
        loss = trainer.train().training_loss
        trainer.save_model("saved")
        return loss, LlamaForCausalLM.from_pretrained("saved").lm_head.weight.sum().item(), replays()

    def generate(model, **options):
        texts = [model.generate(x[None], min_new_tokens=9, max_new_tokens=9, **options).tolist() for x in tokens[:2]]
        return texts, replays()

    warnings.filterwarnings("error", "compile:")
    tokens = torch.randint(3, 64, (8, 12), generator=torch.Generator().manual_seed(0))
    config, in_place = CompileConfig(fullgraph=True), llama().eval()
    config._compile_all_devices = True
    in_place.compile(fullgraph=True)
    results = {
        "training": [train(), train(torch_compile=True), train(torch_compile=True, gradient_checkpointing=True)],
        "generating": [
            generate(llama().eval()),
            generate(llama().eval(), cache_implementation="static", compile_config=config),
            generate(in_place, cache_implementation="static"),
        ],
    }
"""


def test_trainer_and_a_static_cache(tmp_path):
    results = results_of(PROGRAM, tmp_path)
    eager, *compiled = results["training"]
    for *figures, replays in compiled:
        assert figures == pytest.approx(eager[:2], rel=1e-5) and replays == [3]
    (expected, _), *compiled = results["generating"]
    for texts, replays in compiled:
        assert texts == expected and max(replays) == 15  # one plan for every token after each prompt
