"""Faults in checkpointed segments are found, and put down to the right cause."""

import subprocess

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as ckpt

import aegis_sdc
from recompute_support import FORMS, LATE, Flip, Stack, coverage, findings, mlp, run
from support import llama, same_state, train, watching

BOTH = pytest.mark.parametrize("form", ["non-reentrant", "reentrant"])


def gpt2(device):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=32, n_layer=1, n_head=2, n_positions=16, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config).to(device)


def small_llama(device):
    return llama(device, hidden_size=32, intermediate_size=48, num_hidden_layers=1)


def checkpointed(model, form):
    model.gradient_checkpointing_enable({"use_reentrant": form == "reentrant"})
    return model


@pytest.mark.parametrize("form", FORMS)
def test_healthy_training_is_checked_quiet_and_unchanged(out, device, form):
    def attempt():
        torch.manual_seed(0)
        model = Stack(form, mlp(nn.Dropout(0.2)), mlp(nn.BatchNorm1d(32))).to(device)
        return run(model, 3, micro_batches=3)

    plain = attempt()
    with watching(out) as guard:
        assert same_state(attempt(), plain)
    assert guard.findings == []
    assert coverage(guard)["checked"] >= 18
    assert "inputs only" not in coverage(guard)["routes"]


@BOTH
@pytest.mark.parametrize("make", [small_llama, gpt2])
def test_hugging_face_models_are_checked_quiet_and_unchanged(out, device, make, form):
    plain = train(checkpointed(make(device), form), 3, tokens=16)
    with watching(out) as guard:
        assert same_state(train(checkpointed(make(device), form), 3, tokens=16), plain)
    assert guard.findings == []
    assert coverage(guard)["checked"] == coverage(guard)["seen"] == 3


@BOTH
@pytest.mark.parametrize(
    ("make", "layer", "modules"),
    [
        (small_llama, "model.layers.0", ("input_layernorm", "self_attn.o_proj", "mlp.act_fn")),
        (gpt2, "transformer.h.0", ("ln_1", "ln_2", "mlp.act")),
    ],
)
def test_a_bit_flipped_by_a_hook_in_a_transformer_layer(out, device, make, layer, modules, form):
    model = checkpointed(make(device), form)
    steps = [LATE + 4 * n for n in range(len(modules))]
    for number, (name, step) in enumerate(zip(modules, steps, strict=True)):
        model.get_submodule(f"{layer}.{name}").register_forward_hook(Flip(2 * step + number % 2))
    with watching(out) as guard:
        train(model, steps[-1] + 4, autocast=None, batch=1, tokens=8)
    assert findings(guard) == [("corruption", step) for step in steps]
    assert {(f["layer"], f["changed"]) for f in guard.findings} == {(layer, "computation")}


@pytest.mark.parametrize("form", ["non-reentrant", "reentrant", "selective"])
@pytest.mark.parametrize("second_pass", [0, 1])
def test_two_flips_that_cancel_in_a_plain_xor(out, device, form, second_pass):
    model = Stack(form, mlp()).to(device)
    model.blocks[0][1].register_forward_hook(Flip(2 * LATE + second_pass, elements=(2, 6)))
    with watching(out) as guard:
        run(model, LATE + 4)
    assert findings(guard) == [("corruption", LATE)]


def test_the_lowest_bit_of_the_last_activation(out, device):
    model = Stack("non-reentrant", mlp()).to(device)
    model.blocks[0][1].register_forward_hook(Flip(2 * LATE, bit=0))
    with watching(out) as guard:
        run(model, LATE + 4)
    assert findings(guard) == [("corruption", LATE)]
    assert "Gelu" in guard.findings[0]["op"]


def test_every_branch_is_covered(out, device):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(mlp() for _ in range(6))

        def forward(self, x):
            return sum(expert(x) for expert in self.experts)

    model = Stack("non-reentrant", Experts()).to(device)
    model.blocks[0].experts[0][1].register_forward_hook(Flip(2 * LATE))
    model.blocks[0].experts[4][1].register_forward_hook(Flip(2 * (LATE + 4) + 1))
    with watching(out) as guard:
        run(model, LATE + 8)
    assert findings(guard) == [("corruption", LATE), ("corruption", LATE + 4)]


@BOTH
@pytest.mark.parametrize("step", [0, 2])
def test_a_saved_input_that_changes_in_memory(out, device, form, step):
    def flip(now, batch):
        if now == step:
            batch.data.view(torch.int32)[1, 1] ^= 1

    with watching(out) as guard:
        run(Stack(form, mlp()).to(device), 6, before_backward=flip)
    assert findings(guard) == [("corruption", step)]
    assert guard.findings[0]["changed"] == "saved input"


@BOTH
@pytest.mark.parametrize("site", ["saved", "recompute:forward", "recompute:recompute"])
@pytest.mark.parametrize("seed", range(3))
def test_drills(out, device, form, site, seed):
    with watching(out, inject=f"site={site},step=2,value=bit:3,seed={seed}") as guard:
        run(Stack(form, mlp(), mlp()).to(device), 6)
    assert findings(guard) == [("corruption", 2)]
    assert guard.findings[0]["op"] == ("saved input 0" if site == "saved" else "aten::addmm")


def test_a_device_that_always_fails_is_not_taken_for_a_program(out, device):
    with watching(out, inject="site=recompute,rate=1,value=bit:20") as guard:
        run(Stack("non-reentrant", mlp()).to(device), 12)
    assert {verdict for verdict, _ in findings(guard)} == {"corruption"}


@pytest.mark.parametrize(
    ("calls", "steps"),
    [((10,), 12), (range(2 * LATE, 999, 2), LATE + 12), ((2 * LATE,), LATE + 2)],
    ids=["too early", "for good", "too late"],
)
def test_a_difference_without_proof_is_suspect(out, device, calls, steps):
    model = Stack("non-reentrant", mlp()).to(device)
    model.blocks[0][1].register_forward_hook(Flip(*calls))
    with watching(out) as guard:
        run(model, steps)
    assert findings(guard) == [("suspect", calls[0] // 2)]


def test_sampling_draws_once_for_both_passes(out, device):
    model = Stack("non-reentrant", mlp()).to(device)
    with watching(out, budget="1%") as guard:
        # The rate follows the machine's speed, so this goes on until both outcomes were drawn.
        for steps in range(60, 60_000, 60):
            run(model, 60)
            if 0 < coverage(guard)["checked"] < steps:
                break
    counts = coverage(guard)
    assert counts["seen"] == steps
    assert counts["checked"] > 0
    assert counts["unchecked"] == {"not sampled": steps - counts["checked"]}


def test_a_backward_pass_that_runs_twice(out, device):
    x = torch.randn(4, 16, device=device, requires_grad=True)
    block = mlp().to(device)
    with watching(out) as guard:
        loss = ckpt.checkpoint(block, x, use_reentrant=False).sum()
        loss.backward(retain_graph=True)
        x.data.view(torch.int32)[0, 0] ^= 1
        loss.backward()
    assert findings(guard) == [("suspect", 0)]


def test_own_repeated_computation(out, device):
    block = mlp().to(device)
    block[1].register_forward_hook(Flip(2 * LATE + 1))
    with watching(out) as guard:
        for _ in range(LATE + 4):
            x = torch.randn(4, 16, device=device)
            twice = aegis_sdc.repeated(block, "mine")
            twice(x)
            twice(x)
            guard.step()
    assert findings(guard) == [("corruption", LATE)]
    assert guard.findings[0]["layer"] == "mine"


def test_compiled_checkpoints_are_paired_by_content(command, device):
    script = command.script(f"""
        import torch, aegis_sdc
        from torch.utils.checkpoint import checkpoint

        block = torch.nn.Sequential(
            torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
        ).to("{device}")
        model = torch.compile(
            lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager", fullgraph=True
        )
        for drill in (None, "site=store:forward,step=2,rate=1,value=bit:1"):
            with aegis_sdc.protect("out", budget="full", on_sdc="report", inject=drill) as guard:
                for _ in range(3):
                    model(torch.randn(8, 16, device="{device}")).sum().backward()
                    guard.step()
            ours = [f for f in guard.findings if f["sensor"] == "recompute"]
            found = [(f["verdict"], f["step"]) for f in ours]
            print(guard.report()["coverage"]["recompute"]["routes"], found)
    """)
    lines = subprocess.run(script, cwd=command.folder, capture_output=True, text=True)
    assert lines.stdout.splitlines() == [
        "{'operators': 3} []",
        "{'operators': 3} [('corruption', 2)]",
    ], lines.stderr
