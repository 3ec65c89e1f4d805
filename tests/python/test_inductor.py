"""The real Inductor, in a process of its own, which has no hooks until its first guard."""

import json
import os
import pathlib
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import product_training
from aegis_sdc.pytorch import compiled
from support import same_state, watching

STEPS = 3
LINEARS = {f"_orig_mod.blocks.{block}.{name}" for block in "01" for name in ("up", "down")}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32, bias=False)

    def forward(self, x):
        q, k, v = self.up(x).view(2, 16, 3, 2, 16).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.down(heads.transpose(1, 2).flatten(2))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=False)


def train(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(2, 16, 32)).square().mean().backward()
        optimizer.step()
    return [*(weight.detach().clone() for weight in model.parameters()), torch.get_rng_state()]


def observe_training(folder):
    counters = torch._dynamo.utils.counters
    model = torch.compile(Model(), fullgraph=True)
    plain = train(model)
    seen = {}

    def run(name, **options):
        graphs = counters["stats"]["unique_graphs"]
        with watching(folder / name, **options) as guard:
            same = same_state(plain, train(model))
        seen[name] = {"same": same, "new graphs": counters["stats"]["unique_graphs"] - graphs}
        seen[name] |= {"findings": guard.findings, "coverage": guard.report()["coverage"]}

    drill = "step=1,value=add:0.01,site=matmul"
    run("compiled before")
    run("fault, compiled before", inject=drill)
    torch.compiler.reset()
    run("from the cache")
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        run("compiled under guard")
    for part in ("forward", "dgrad", "wgrad"):
        run(part, inject=f"{drill}:{part}")
    run("attention", inject="site=attention:dV,step=1,value=add:1")
    return seen


def observe_products(folder):
    loss = torch.compile(product_training.loss, fullgraph=True)
    plain = product_training.train("cpu", loss)
    seen = {}
    for name, drill in {"products": None, "products, fault": "step=1,value=add:100"}.items():
        options = {"inject": f"site=matmul,{drill}"} if drill else {}
        with watching(folder / name, **options) as guard:
            same = same_state(plain, product_training.train("cpu", loss))
        seen[name] = {"same": same, "findings": guard.findings}
        seen[name]["coverage"] = guard.report()["coverage"]["matmul"]
    return seen


def observe_blind_spots(folder):
    """Only the code that Inductor writes matters here, so its kernels are not built."""
    from torch.nn.attention.flex_attention import flex_attention

    linear, x = torch.nn.Linear(64, 64).bfloat16().eval(), torch.randn(32, 64).bfloat16()
    heads = list(torch.randn(3, 1, 2, 128, 16))
    template = {"freezing": True, "max_autotune": True, "max_autotune_gemm_backends": "CPP"}
    forms = {
        "flex_attention": (flex_attention, heads, {}),
        "matmul template of Inductor": (torch.nn.Linear(64, 64), [x.float()], template),
        "oneDNN fusion of Inductor": (linear, [x], {"freezing": True}),
    }
    builder = "torch._inductor.async_compile.AsyncCompile.cpp_pybinding"
    seen = {}
    for name, (function, arguments, config) in forms.items():
        with (
            torch._inductor.config.patch(config),
            mock.patch(builder, return_value=lambda *_: None),
            torch.no_grad(),
            watching(folder / name) as guard,
        ):
            graph = torch.compile(function, fullgraph=True)
            for _ in range(STEPS):
                graph(*arguments)
        seen[name] = guard.report()["coverage"]
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductor")
    # An empty cache, and none of the probes and headers that only pay off for large models.
    settings = {"CACHE_DIR": str(folder / "cache"), "COMPILE_THREADS": "1", "VEC_ISA_OK": "1"}
    environment = os.environ | {f"TORCHINDUCTOR_{key}": value for key, value in settings.items()}
    line = [sys.executable, __file__, str(folder)]
    result = subprocess.run(line, capture_output=True, text=True, timeout=600, env=environment)
    assert result.returncode == 0, result.stderr
    assert "aegis-sdc: warning" not in result.stderr, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "graphs"), [("compiled before", 0), ("from the cache", 1), ("compiled under guard", 1)]
)
def test_training_keeps_its_bits_and_its_one_graph(seen, name, graphs):
    run = seen[name]
    assert (run["same"], run["new graphs"], run["findings"]) == (True, graphs, [])
    assert run["coverage"]["matmul"]["checked"] == run["coverage"]["matmul"]["seen"] == 12 * STEPS
    assert run["coverage"]["attention"]["routes"] == {"dV+dK+dQ+O": 2 * STEPS}


@pytest.mark.parametrize("name", ["from the cache", "compiled under guard"])
def test_a_compiled_checkpoint_is_compared(seen, name):
    assert seen[name]["coverage"]["recompute"]["checked"] == STEPS


def finding_of(run, sensor):
    (finding,) = (finding for finding in run["findings"] if finding["sensor"] == sensor)
    assert (finding["verdict"], finding["step"]) == ("corruption", 1)
    return finding


@pytest.mark.parametrize("part", ["forward", "dgrad", "wgrad"])
def test_a_fault_names_its_module(seen, part):
    finding = finding_of(seen[part], "matmul")
    assert (finding["layer"] in LINEARS, finding["part"]) == (True, part), finding["layer"]


@pytest.mark.parametrize(
    "expression",
    [
        "L['self'].layers.0.up",
        "getattr(L['self'].layers, '0').up",
        "L['self']._modules['layers'][0].__dict__['_modules']['up']",
    ],
)
def test_every_spelling_of_a_module_gives_its_path(expression):
    node = types.SimpleNamespace(meta={"nn_module_stack": {"key": (expression, torch.nn.Linear)}})
    assert compiled._path_of(node) == (".layers.0.up", True)


def test_fp8_and_experts_keep_their_bits_and_show_a_fault(seen):
    quiet = seen["products"]
    assert (quiet["same"], quiet["findings"]) == (True, [])
    assert quiet["coverage"]["checked"] >= 5 * product_training.STEPS
    assert quiet["coverage"]["work_checked"] == quiet["coverage"]["work_seen"]
    finding_of(seen["products, fault"], "matmul")


def test_a_fault_in_attention_names_its_module(seen):
    assert finding_of(seen["attention"], "attention")["layer"].startswith("_orig_mod.blocks.")


def test_a_graph_compiled_without_a_guard_names_a_line_of_the_program(seen):
    layer = finding_of(seen["fault, compiled before"], "matmul")["layer"]
    assert layer.startswith("_orig_mod at test_inductor.py:")


@pytest.mark.parametrize(
    ("sensor", "reason"),
    [
        ("attention", "flex_attention"),
        ("matmul", "matmul template of Inductor"),
        ("matmul", "oneDNN fusion of Inductor"),
    ],
)
def test_kernels_that_hide_their_work_are_counted(seen, sensor, reason):
    if "oneDNN" in reason and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 kernels for this CPU")
    assert seen[reason][sensor]["unchecked"] == {reason: STEPS}


if __name__ == "__main__":
    import torch._dynamo
    import torch._inductor.config

    where = pathlib.Path(sys.argv[1])
    with torch._inductor.config.patch({"cpp.simdlen": 1, "cpp_cache_precompile_headers": False}):
        training = observe_training(where) | observe_products(where)
    print(json.dumps(training | observe_blind_spots(where)))
