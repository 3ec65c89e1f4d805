"""The recipes of docs/frameworks.md, with the real packages."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

import aegis_sdc
from framework_runs import FAULTY_STEP, run_three_ways
from support import batch_of_text, llama, same_bits, verdicts, watching

#: The slow imports; what is saved after 2 steps; what would be saved right after the faulty one.
FRAMEWORKS = {
    "transformers": (
        ["accelerate", "transformers.trainer", "transformers.models.llama.modeling_llama"],
        "checkpoint-2",
        "checkpoint-4",
    ),
    "lightning": (["lightning"], "step=2.ckpt", "step=4.ckpt"),
    "megatron": (["megatron.core"], "iter_2", "iter_4/metadata.json"),
    "torchtitan": (
        ["torchtitan", "datasets", "grain.python"],
        "checkpoint/step-2",
        "checkpoint/step-4/.metadata",
    ),
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_fault_on_the_second_rank_stops_the_next_save(jobs, tmp_path, framework):
    imports, before, after = FRAMEWORKS[framework]
    if importlib.util.find_spec(package := imports[0].partition(".")[0]) is None:
        pytest.skip(f"needs {package}")
    first, second = jobs.run(
        run_three_ways, 2, tmp_path, imports=imports, framework=framework
    ).results
    assert (first[0], second) == (True, [True, "WrongResult"])
    assert first[1] is not None

    healthy = aegis_sdc.read_report(tmp_path / "healthy")
    assert (healthy["findings"], healthy["warnings"], healthy["steps"]) == ([], {}, 8)
    assert healthy["coverage"]["matmul"]["checked"] >= 80
    assert (healthy["checkpoints"], healthy["checkpoint"]["steps"]) == (4, 8)
    assert (tmp_path / "healthy-saves" / after).exists()

    faulty = aegis_sdc.read_report(tmp_path / "faulty")
    found = [(each["verdict"], each["rank"], each["step"]) for each in faulty["findings"]]
    assert found == [("corruption", 1, FAULTY_STEP)]
    named = faulty["checkpoint"]["paths"]
    assert any(Path(path).is_relative_to(tmp_path / "faulty-saves" / before) for path in named)
    assert all(map(os.path.exists, named))
    assert not (tmp_path / "faulty-saves" / after).exists()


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
