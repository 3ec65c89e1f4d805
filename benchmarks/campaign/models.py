"""The models that the campaign trains, and the text that it trains them on."""

import dataclasses
import functools
import re
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Model:
    #: A model type of `transformers`, or with no `config` the name of a pretrained model.
    source: str
    #: Sequences in a step, on the CPU and on a GPU.
    batch: tuple[int, int]
    tokens: int
    config: dict[str, Any] | None = None


def _scratch(
    kind: str, batch: tuple[int, int], tokens: int, width: int, inner: int, heads: int, **more: Any
) -> Model:
    config = {
        "vocab_size": _BYTES,
        "hidden_size": width,
        "n_inner" if kind == "gpt2" else "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
        "max_position_embeddings": tokens,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return Model(kind, batch, tokens, config | more)


_EAGER: dict[str, Any] = {"attn_implementation": "eager"}
_DEEP_AND_EAGER: dict[str, Any] = _EAGER | {"num_hidden_layers": 4}
_EXPERTS: dict[str, Any] = {
    "num_local_experts": 4,
    "experts_implementation": "eager",
    "num_key_value_heads": 2,
}

MODELS = {
    "gpt2": Model("openai-community/gpt2", (1, 64), 64),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", (1, 64), 64),
    "llama-8b-layer": _scratch(
        "llama", (1, 16), 256, 4096, 14336, 32, num_key_value_heads=8, num_hidden_layers=1
    ),
    "llama-2048": _scratch(
        "llama", (1, 2), 2048, 2048, 5632, 16, num_key_value_heads=4, vocab_size=16384
    ),
    "llama-2048-16k": _scratch("llama", (1, 16), 1024, 2048, 2048, 16, num_hidden_layers=1),
    "gpt2-768": _scratch("gpt2", (1, 4), 1024, 768, 3072, 12, vocab_size=16384),
    "llama-512": _scratch("llama", (2, 16), 256, 512, 1376, 8, num_hidden_layers=4),
    "llama-128": _scratch("llama", (2, 2), 128, 128, 384, 2, num_key_value_heads=1),
    "llama-64": _scratch("llama", (2, 2), 32, 64, 64, 2, num_hidden_layers=1),
    "gpt2-128": _scratch("gpt2", (2, 32), 128, 128, 512, 4, vocab_size=1024),
    "mixtral-128": _scratch("mixtral", (4, 32), 128, 128, 256, 4, **_EXPERTS),
    # Eager attention is made of matmuls with at least one block for each head of each sequence.
    "llama-long": _scratch("llama", (2, 64), 256, 128, 128, 8, **_EAGER),
    "llama-short": _scratch("llama", (32, 2048), 16, 128, 128, 8, **_EAGER),
    "llama-tiny-heads": _scratch("llama", (128, 4096), 6, 64, 64, 16, **_DEEP_AND_EAGER),
    "neox-tiny-heads": _scratch(
        "gpt_neox", (128, 4096), 4, 64, 64, 16, rotary_pct=0.5, **_DEEP_AND_EAGER
    ),
}


def build(name: str) -> torch.nn.Module:
    model = MODELS[name]
    factory: Any = transformers.AutoModelForCausalLM
    built: torch.nn.Module
    if model.config is None:
        built = factory.from_pretrained(model.source, dtype=torch.float32)
    else:
        built = factory.from_config(transformers.AutoConfig.for_model(model.source, **model.config))
    return built.train()  # type: ignore[no-any-return]


@functools.cache
def text_for(name: str) -> torch.Tensor:
    """Python's language reference, which every installation has, as the model's tokens."""
    text = "".join(topics.values())
    if config := MODELS[name].config:
        if config["vocab_size"] == _BYTES:
            return torch.tensor(list(text.encode()))
        # Many tokens are rare or absent, as in a real vocabulary. Their gradients are nearly equal
        # at every position, which is the worst case for a tensor core.
        words = re.findall(r"\w+|\S", text)
        numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
        return torch.tensor([numbers[word] % config["vocab_size"] for word in words])
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODELS[name].source)
    return torch.tensor(tokenizer(text[:200_000], verbose=False).input_ids)
