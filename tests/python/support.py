"""Models, training loops and a way to call the command line."""

import functools
import subprocess
import sys
import textwrap

import torch

import aegis_sdc


def watching(out, **options):
    """A guard that checks everything and lets the test go on."""
    return aegis_sdc.protect(out, **{"budget": "full", "on_sdc": "report", **options})


def verdicts(guard):
    return [(finding["verdict"], finding["step"]) for finding in guard.findings]


def same_bits(x, y):
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return False
    x, y = (t.detach().reshape(-1).contiguous().clone().view(torch.uint8) for t in (x, y))
    return torch.equal(x, y)


def sees_accumulators(device):
    """Whether bf16 matmuls get a route that sees their fp32 accumulators."""
    return device == "cuda" or torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def _text():
    from pydoc_data.topics import topics

    return torch.tensor(list("".join(topics.values()).encode()))


def batch_of_text(batch=4, tokens=64):
    return _text()[torch.randint(len(_text()) - tokens, (batch, 1)) + torch.arange(tokens)]


def llama(device, **config):
    import transformers

    torch.manual_seed(0)
    defaults = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 344,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "use_cache": False,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**defaults | config)).to(device)


def mixtral(device, dtype=torch.float32, **config):
    import transformers

    torch.manual_seed(0)
    defaults = {"vocab_size": 256, "num_attention_heads": 2, "use_cache": False}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**defaults | config))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.to(device, dtype)


def train(model, steps, autocast=torch.bfloat16, batch=4, tokens=64):
    """Train a language model, and return its weights and the random state."""
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    model.train()
    for _ in range(steps):
        text = batch_of_text(batch, tokens).to(device)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = model(text, labels=text).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    state = [weight.detach().clone() for weight in model.parameters()] + [torch.get_rng_state()]
    return state + ([torch.cuda.get_rng_state()] if device == "cuda" else [])


def same_state(x, y):
    return all(same_bits(a, b) for a, b in zip(x, y, strict=True))


class Command:
    """Calls `aegis-sdc` in a scratch folder."""

    def __init__(self, folder):
        self.folder = folder

    def line(self, *arguments):
        return [sys.executable, "-m", "aegis_sdc", *map(str, arguments)]

    def __call__(self, *arguments, **options):
        line = self.line(*arguments)
        return subprocess.run(
            line, cwd=self.folder, capture_output=True, text=True, timeout=300, **options
        )

    def script(self, source, name="script.py"):
        """Write a Python script, and return the command that runs it."""
        (self.folder / name).write_text(textwrap.dedent(source))
        return [sys.executable, str(self.folder / name)]
