"""The recipes of docs/frameworks.md, with the real packages."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aegis_sdc
import framework_runs
from framework_runs import FAULTY_STEP, example, run_three_ways
from support import batch_of_text, llama, same_bits, verdicts, watching


def assert_protected(folder, before, after):
    """`before` is saved after 2 steps, and `after` would be saved right after the faulty one."""
    healthy = aegis_sdc.read_report(folder / "healthy")
    assert (healthy["findings"], healthy["steps"]) == ([], 8)
    assert healthy["coverage"]["matmul"]["checked"] >= 40
    assert (healthy["checkpoints"], healthy["checkpoint"]["steps"]) == (4, 8)
    assert (folder / "healthy-saves" / after).exists()

    faulty = aegis_sdc.read_report(folder / "faulty")
    assert [(f["verdict"], f["step"]) for f in faulty["findings"]] == [("corruption", FAULTY_STEP)]
    named = faulty["checkpoint"]["paths"]
    assert any(Path(path).is_relative_to(folder / "faulty-saves" / before) for path in named)
    assert all(map(os.path.exists, named))
    assert not (folder / "faulty-saves" / after).exists()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_hugging_face_trainer(tmp_path):
    pytest.importorskip("accelerate")
    run_three_ways(example("hf_trainer").train, tmp_path)
    assert_protected(tmp_path, "checkpoint-2", "checkpoint-4/model.safetensors")


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
    run_three_ways(functools.partial(example("lightning_module").train, **quiet), tmp_path)
    assert_protected(tmp_path, "step=2.ckpt", "step=4.ckpt")


@pytest.mark.parametrize(
    ("package", "before", "after"),
    [
        ("megatron", "iter_2", "iter_4/metadata.json"),
        ("torchtitan", "checkpoint/step-2", "checkpoint/step-4/.metadata"),
    ],
)
def test_frameworks_that_are_made_for_gpus(tmp_path, package, before, after):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "TORCH_COMPILE_DISABLE": "1"}
    line = [sys.executable, framework_runs.__file__, package, tmp_path]
    subprocess.run(line, check=True, timeout=600, env=os.environ | on_cpu)
    assert_protected(tmp_path, before, after)


def test_generation_is_checked_without_an_optimizer(device, out):
    model, prompt = llama(device, use_cache=True).eval(), batch_of_text(2, 8).to(device)

    @torch.inference_mode()
    def generate():
        return model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False)

    plain = generate()
    with watching(out) as guard:
        assert same_bits(generate(), plain)
    assert (guard.findings, guard.report()["steps"]) == ([], 0)
    assert guard.report()["coverage"]["matmul"]["checked"] >= 4 * 15
    with watching(out, inject="site=matmul,step=2,value=nan") as guard:
        for _ in range(4):
            generate()
            guard.step()
    assert verdicts(guard) == [("corruption", 2)]
