"""Runs one of examples/frameworks on a job's ranks: plainly, protected, and with a fault.

Megatron-Core and torchtitan must be talked into using the CPU.
"""

import contextlib
import functools
import importlib
import json
import os
import types
from pathlib import Path

import pytest
import torch

import aegis_sdc
from support import same_state

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
FAULTY_STEP = 3


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


def run_three_ways(me, framework):
    """Returns whether protection kept the bits, and leaves two run directories."""
    folder = Path(me.folder)
    (folder / str(me.rank)).mkdir()
    os.chdir(folder / str(me.rank))
    os.environ.update(CUDA_VISIBLE_DEVICES="", LOCAL_WORLD_SIZE=str(me.world))
    torch._dynamo.config.disable = True
    me.init()
    train = globals()[framework]()

    def state(name):
        weights = train(str(folder / name)).state_dict().values()
        local = [getattr(w, "to_local", w.detach)() for w in weights if torch.is_tensor(w)]
        return [*local, torch.get_rng_state()]

    plain = state("plain")
    with aegis_sdc.protect(folder / "healthy", budget="full") as guard:
        unchanged = same_state(plain, state("healthy-saves"))
        guard.verify()
        torch.distributed.barrier()
    drill = f"site=matmul:wgrad,step={FAULTY_STEP},rank=1,value=add:0.5"
    try:
        with aegis_sdc.protect(folder / "faulty", budget="full", inject=drill):
            state("faulty-saves")
    except BaseException as error:
        # Whatever else a rank raises, because the other has gone.
        me.leave([unchanged, type(error).__name__])
    return [unchanged, None]


def transformers():
    return functools.partial(example("hf_trainer").train, use_cpu=True, disable_tqdm=True)


def lightning():
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    def train(folder):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"accelerator": "cpu", "devices": 2, "plugins": TorchElasticEnvironment()}
        return example("lightning_module").train(folder, **quiet, **ranks)

    return train


def on_the_host(create):
    def creating(*args, device=None, **kwargs):
        return create(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return creating


def megatron():
    """Its buffers and its random numbers are asked of CUDA by name."""
    from megatron.core import parallel_state, tensor_parallel

    module = example("megatron_core")
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = torch.cuda.synchronize = lambda: None
    torch.zeros, torch.tensor = on_the_host(torch.zeros), on_the_host(torch.tensor)
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda x, *to: (
        type_of(x, *to) if to else type_of(x).replace("torch.", "torch.cuda.")
    )
    tensor_parallel.model_parallel_cuda_manual_seed = lambda seed: None
    tracker = types.SimpleNamespace(fork=contextlib.nullcontext)
    tensor_parallel.get_cuda_rng_tracker = lambda: tracker
    parallel_state.initialize_model_parallel()
    return module.train


class HostAsDevice:
    """What torchtitan asks of `torch.cuda`, mostly for its memory statistics."""

    def get_device_name(self, _device):
        return "cpu"

    def get_device_properties(self, _device):
        return types.SimpleNamespace(total_memory=1)

    def memory_stats(self, _device):
        return {}

    def device_count(self):
        return 2

    def __getattr__(self, _name):
        return lambda *args: None


def causal_attention(self, q_THK, k_THK, v_THV, *, scale=None, **kwargs):
    """torchtitan finds each argument's sharding by its name."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def write_text_and_tokenizer():
    import tokenizers

    words = {"<s>": 0, "</s>": 1} | {f"w{n}": n for n in range(2, 99)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    lines = (" ".join(f"w{2 + row * n % 97}" for n in range(40)) for row in range(200))
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))


def torchtitan():
    """It has no CPU device, and none of its attention kernels trains on one."""
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", HostAsDevice()
    utils.get_peak_flops = lambda name: 1.0
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torchtitan.components import data
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import VarlenInnerAttention

    VarlenInnerAttention.forward = causal_attention
    distributed.set_pg_timeouts = lambda **_: None
    # Gloo cannot scale while it reduces.
    fsdp = torch.distributed.fsdp.FSDPModule
    fsdp.set_gradient_divide_factor = lambda self, _: self.set_force_sum_reduction_for_comms(True)
    torch.autograd.set_multithreading_enabled(False)
    write_text_and_tokenizer()

    def train(folder):
        # It would hand out the last run's mesh.
        _clear_sharding_prop_cache()
        config = example("torchtitan_config").small_llama()
        config.dump_folder, config.hf_assets_path = folder, "."
        config.model.layers = config.model.layers[:1]
        config.model.local_compile_regions = []
        # The CPU has no matmul from bf16 to fp32.
        config.training.mixed_precision_param = "float32"
        source = IndexedJsonlSource.Config(patterns=("text.jsonl",))
        text = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
        config.dataloader.dataset = data.ConcatThenSplitPackingConfig(dataset=text)
        trainer = config.build()
        try:
            trainer.train()
        finally:
            trainer.engine.checkpointer.maybe_wait_for_saving()
            trainer.close()
        return trainer.engine.model_parts[0]

    return train
