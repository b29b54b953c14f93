"""Workloads on SmolLM2-135M-Instruct: transformers' own programs, and examples/chat.py."""

import itertools
import pydoc_data.topics

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, CONTEXT = 32, 32, 1024
LORA_BATCH = 4, 256
_READ_SHAPE = 1 << 17, 1024  # of float32, which is far more than a cache holds


def tokens_of(text):
    from tokenizers import Tokenizer

    from examples import chat

    return Tokenizer.from_file(chat.fetch(SOURCE, "tokenizer.json")).encode(text).ids


def passages(count, length):
    """The starts of the longer topics of Python's own manual, which every installation has."""
    texts = dict.fromkeys(" ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items()))
    long = [text for text in texts if len(text) > 8 * length]
    return [tokens_of(text)[:length] for text in long[:: max(len(long) // count, 1)][:count]]


def _pretrained(framework, dtype, bits):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=getattr(framework.api, dtype))
    return framework.api.nn.utils.quantize_(model, bits) if bits else model


def generate(framework, dtype, bits, prompt):
    """The step gives the greedy tokens."""
    model, tokens = _pretrained(framework, dtype, bits), framework.api.tensor([prompt])
    options = {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return lambda: model.generate(tokens, attention_mask=tokens >= 0, **options)[0, len(prompt) :].tolist()


def lora(framework, bits):
    """The step gives its loss, and the bytes of the frozen weights."""
    import peft

    api, config = framework.api, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(_pretrained(framework, "float32", bits), config)
    frozen = sum(x.nbytes for x in model.parameters() if not x.requires_grad)
    optimizer = api.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
    tokens = api.tensor(passages(*LORA_BATCH))

    def step():
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), frozen

    return step


def chat_model(dtype="float32", bits=None):
    """As the example prepares it."""
    import minitensor as flow
    from examples import chat

    model = chat.load_model(SOURCE, getattr(flow, dtype))
    if bits:
        chat.quantize(model, bits, tokens_of(chat.TYPICAL))
    return model


def chatting(framework, dtype, bits, prompt):
    """A step is one sampled token, of the first few after the prompt. It gives the bytes of the weights."""
    from examples import chat

    model = chat_model(dtype, bits)
    decoder, size = chat.Decoder(model, CONTEXT, 0.3, 40, 0.9), sum(x.nbytes for x in model.parameters())
    next(chat.generate(decoder, prompt))
    answers = (itertools.islice(chat.generate(decoder, prompt, len(prompt) - 1), TOKENS) for _ in itertools.count())
    tokens = itertools.chain.from_iterable(answers)
    return lambda: (next(tokens), size)[1]


def sampling(framework):
    """The example's, as a Graph of its own. So the time includes a Graph's call, which a token pays in any case."""
    from examples import chat

    graph = framework.api.nn.Graph.trace(lambda logits: chat.sample(logits, 0.3, 40, 0.9))
    logits = framework.random(chat.read_config(SOURCE).vocab_size)
    return lambda: graph(logits).item()


def reading(framework, how):
    """The step reads a large matrix once, and gives its bytes."""
    matrix = framework.api.ones(_READ_SHAPE)
    read = matrix.sum if how == "sum" else lambda: matrix @ matrix[0]
    return lambda: (read(), matrix.nbytes)[1]
