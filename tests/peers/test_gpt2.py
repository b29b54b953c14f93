import numpy as np
import pytest
import torch

import minitensor as flow
from examples import gpt2 as example
from tests.peers.gpt2 import under_pytorch
from tests.support import assert_close


def twin_of(model):
    theirs = under_pytorch()
    twin = theirs.GPT2(theirs.Config(**vars(model.config))).eval().to(getattr(torch, model.wte.weight.dtype.name))
    twin.load_state_dict({name: torch.tensor(x.numpy()) for name, x in model.state_dict().items()})
    return twin


def test_the_loss_and_its_gradients():
    model = example.GPT2(example.Config(n_layer=2, n_head=2, n_embd=16, n_positions=24, vocab_size=50)).double().eval()
    twin, tokens = twin_of(model), flow.randint(50, (3, 20))
    model.loss(tokens).backward(), twin.loss(torch.tensor(tokens.numpy())).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad.numpy(), 1e-9, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_published_weights_give_the_same_logits_and_sensible_text(source):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(example.fetch(source, "tokenizer.json"))
    model, tokens = example.load_model(source).eval(), tokenizer.encode("Monday, Tuesday, Wednesday, Thursday,").ids
    twin = twin_of(model)
    with flow.no_grad(), torch.no_grad():
        ours, theirs = (
            model.logits(model(flow.tensor([tokens]))).numpy(),
            twin.logits(twin(torch.tensor([tokens]))).numpy(),
        )
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"{source}: relative error {error:.1e}")
    assert error < 1e-4
    assert tokenizer.decode(list(example.generate(model, tokens, 3, 0, 1))) == " Friday, Saturday"
