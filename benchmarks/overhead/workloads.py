"""The models that are timed, at full size for a GPU and scaled down for the CPU."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers

VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    tokens: int


@dataclasses.dataclass(frozen=True)
class Workload:
    family: str
    cuda: Size
    cpu: Size
    recompute: bool = False


_25M = Size(512, 1376, 8, 8, 8, 512)
_8B = Workload("llama", Size(4096, 14336, 2, 32, 8, 8192), Size(1024, 3584, 1, 8, 2, 512))
_70B = Workload("llama", Size(8192, 28672, 1, 64, 8, 8192), Size(2048, 7168, 1, 16, 2, 256))
WORKLOADS = {
    "llama-25m": Workload("llama", _25M, _25M),
    "llama-8b": _8B,
    "llama-8b-recompute": dataclasses.replace(_8B, recompute=True),
    "llama-70b": _70B,
    "llama-70b-recompute": dataclasses.replace(_70B, recompute=True),
    "experts": Workload("mixtral", Size(2048, 5632, 2, 16, 4, 8192), Size(512, 768, 2, 8, 2, 512)),
    "gpt2-small": Workload("gpt2", Size(768, 3072, 12, 12, 12, 1024), Size(192, 768, 12, 3, 3, 64)),
    "tiny": Workload("llama", Size(64, 128, 1, 1, 1, 32), Size(64, 128, 1, 1, 1, 32)),
}


def _model(family: str, size: Size) -> Any:
    settings: dict[str, Any] = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        settings |= {"n_embd": size.width, "n_layer": size.layers, "n_head": size.heads}
        settings |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    else:
        settings |= {
            "hidden_size": size.width,
            "intermediate_size": size.inner,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.kv_heads,
        }
    config = transformers.AutoConfig.for_model(family, use_cache=False, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


class Training:
    def __init__(self, name: str, device: str, bf16: bool = True) -> None:
        workload = WORKLOADS[name]
        self._size: Size = getattr(workload, device)
        self._device = device
        self._bf16 = bf16
        torch.manual_seed(0)
        with torch.device(device):
            self.model = _model(workload.family, self._size).train()
        # Grouped matmuls have no autocast, and six copies must fit one GPU.
        if bf16 and (device == "cuda" or workload.family == "mixtral"):
            self.model.bfloat16()
        if workload.recompute:
            self.model.gradient_checkpointing_enable()
        self._optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def step(self, around: Callable[[], AbstractContextManager[Any]] = nullcontext) -> torch.Tensor:
        text = torch.randint(VOCABULARY, (1, self._size.tokens), device=self._device)
        with around():
            with torch.autocast(self._device, torch.bfloat16, self._bf16):
                loss: torch.Tensor = self.model(text, labels=text).loss
            loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()
