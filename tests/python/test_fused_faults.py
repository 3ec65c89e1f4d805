"""Faults in fused attention are caught, and told from what a program does itself."""

import json
import subprocess

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from aegis_sdc import fused_attention, read_report
from aegis_sdc.cli.replay import replay
from fused_support import RESULTS, both_passes, is_quiet, scores_coverage, sdpa, tensors
from support import llama, train, verdicts, watching

PASSES = ("forward", "backward")


def drilled(out, drill, given, attend=sdpa, **options):
    with watching(out, attention="fused", inject=drill) as guard:
        both_passes(attend, given, **options)
    return guard


def flipped_bits(element):
    pair = torch.tensor([element["observed"], element["reference"]]).view(torch.int32)
    return int(pair[0] ^ pair[1]) % 2**32


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("which", PASSES)
def test_the_lowest_bit_of_one_score_in_a_llama(out, device, which, checkpointed):
    model = llama(device, num_attention_heads=2, num_key_value_heads=1)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    drill = f"site=scores:{which},step=1,value=bit:0"
    with watching(out, attention="fused", inject=drill) as guard:
        train(model, 3, batch=2)
    assert verdicts(guard) == [("corruption", 1)]
    finding = guard.findings[0]
    assert (finding["sensor"], finding["wrong_passes"]) == ("scores", [which])
    assert finding["layer"].endswith("self_attn")
    assert scores_coverage(guard)["checked"] == 6


@pytest.mark.parametrize("which", PASSES)
def test_every_bit_is_caught_and_located(out, device, which):
    given = tensors(device, 200, batch=2, heads=(2, 1))
    for bit in range(32):
        drill = f"site=scores:{which},step=0,value=bit:{bit},seed={bit}"
        guard = drilled(out, drill, given, is_causal=bit % 2 == 0)
        assert verdicts(guard) == [("corruption", 0)]
        assert flipped_bits(guard.findings[0]["elements"][0]) == 1 << bit


@pytest.mark.parametrize("shape", ["run4", "stride:16", "block", "sm:0"])
def test_periodic_sign_flips_in_packed_sequences(out, device, shape):
    starts = torch.tensor([0, 140, 140, 300], dtype=torch.int32, device=device)
    drill = f"site=scores,step=0,value=bit:31,shape={shape}"
    given = tensors(device, 300, dtype=torch.float16, width=128, heads=(1, 1))
    guard = drilled(out, drill, given, fused_attention, query_starts=starts)
    assert verdicts(guard) == [("corruption", 0)]


@pytest.mark.parametrize(
    "site", ["scores:forward", "scores:backward", "attention:O", "attention:dK"]
)
def test_a_stuck_fault_is_reproducible(out, device, site):
    guard = drilled(out, f"site={site},always,value=add:30", tensors(device, batch=2))
    assert verdicts(guard) == [("reproducible", 0)]


@pytest.mark.parametrize("value", ["add:0.05", "add:1e30", "nan"])
@pytest.mark.parametrize("result", RESULTS)
def test_accumulators_show_small_and_huge_faults(out, device, result, value):
    if device == "cuda" and value == "add:0.05":
        value = "add:30"
    guard = drilled(out, f"site=attention:{result},step=0,value={value}", tensors(device))
    assert verdicts(guard) == [("corruption", 0)]
    assert guard.findings[0]["wrong_results"] == [result]


def change_between_passes(guard, device, name, steps):
    for step in range(steps):
        inputs = dict(zip("QKV", tensors(device), strict=False))
        inputs["O"] = sdpa(*(tensor.requires_grad_() for tensor in inputs.values()))
        if step == steps - 1:
            inputs[name].data[0, 1, 77, 5] += 1
        inputs["O"].backward(torch.randn_like(inputs["O"]))
        guard.step()


@pytest.mark.parametrize("name", ["Q", "K"])
def test_an_input_that_changes_in_memory_is_named(out, device, name):
    with watching(out, attention="fused") as guard:
        change_between_passes(guard, device, name, 2)
    assert verdicts(guard) == [("corruption", 1)]
    assert guard.findings[0]["changed_inputs"] == [name]


def test_a_change_at_a_site_that_never_matched_is_only_suspect(out, device):
    with watching(out, attention="fused") as guard:
        change_between_passes(guard, device, "K", 1)
    assert verdicts(guard) == [("suspect", 0)]


@pytest.mark.parametrize("lossy", [False, True])
def test_offloaded_activations_are_no_fault(out, device, lossy):
    def pack(tensor):
        return tensor.to(
            torch.float8_e5m2 if lossy and tensor.dtype == torch.bfloat16 else tensor.dtype,
            copy=True,
        ), tensor.dtype

    with watching(out, attention="fused") as guard:
        for _ in range(3):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[0].to(kept[1])):
                both_passes(sdpa, tensors(device))
            guard.step()
            guard.verify()
    assert verdicts(guard) == ([("unrepeatable", 0)] if lossy else [])
    assert scores_coverage(guard)["checked"] == (1 if lossy else 3)


def test_a_checkpoint_that_does_not_repeat_itself_is_no_fault(out, device):
    def noisy(*inputs):
        options = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(lambda q, k, v: sdpa(q + torch.rand_like(q), k, v), *inputs, **options)

    with watching(out, attention="fused") as guard:
        for _ in range(3):
            both_passes(noisy, tensors(device))
            guard.step()
    assert not [finding for finding in guard.findings if finding["sensor"] == "scores"]
    assert scores_coverage(guard)["checked"] == 3


@pytest.mark.parametrize("site", ["scores:forward", "attention:dV"])
def test_a_bundle_replays(out, device, capsys, site):
    guard = drilled(out, f"site={site},step=0,value=add:30", tensors(device, heads=(2, 1)))
    capsys.readouterr()
    code = replay(out / guard.findings[0]["evidence"], runs=3, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (code, report["result"]) == (0, "passed")
    assert [e["tensor"] for e in report["saved"]["elements"]] == ["S" if "scores" in site else "dV"]
    drill = f"site={site},step=1,value=add:30"
    code = replay(out / guard.findings[0]["evidence"], runs=3, as_json=True, inject=drill)
    assert (code, json.loads(capsys.readouterr().out)["wrong_runs"]) == (1, 1)


def compile_for(device, function, **options):
    """On the CPU, Inductor would spend most of a minute in the C++ compiler."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("form", ["plain", "checkpointed", "function"])
def test_compiled_graphs_are_checked(out, device, form):
    def attend(q, k, v):
        if form == "checkpointed":
            return checkpoint(sdpa, 2 * q, k, v, use_reentrant=False)
        return (fused_attention if form == "function" else sdpa)(2 * q, k, v, is_causal=True)

    compiled = compile_for(device, attend, dynamic=form == "plain")
    drill = "site=scores:backward,step=2,value=bit:0"
    with watching(out, attention="fused", inject=drill) as guard:
        for step in range(3):
            assert is_quiet(guard)
            given = tensors(device, 70 + (step if form == "plain" else 0))
            torch.testing.assert_close(both_passes(compiled, given), both_passes(attend, given))
            guard.step()
    assert verdicts(guard) == [("corruption", 2)]
    assert scores_coverage(guard)["checked"] == 6


def test_a_compiled_llama_that_makes_no_mask(out, device):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    model = llama(device, num_attention_heads=2, intermediate_size=32, num_hidden_layers=1)
    model.set_attn_implementation("unmasked")
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    with watching(out, attention="fused", inject="site=scores,step=1,value=bit:0") as guard:
        train(model, 2, batch=1, tokens=16)
    assert verdicts(guard) == [("corruption", 1)]


class Checkpointed(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v):
        return checkpoint(
            lambda x: sdpa(2 * x, k, v).tanh(), q, use_reentrant=False, **self.options
        )


@pytest.mark.parametrize("form", ["eager", "compiled", "saved"])
def test_a_fault_in_a_checkpoints_first_pass(out, device, form):
    def saving_attention():
        return create_selective_checkpoint_contexts([torch.ops.aegis_sdc.attention_forward.default])

    model = Checkpointed(context_fn=saving_attention) if form == "saved" else Checkpointed()
    if form == "compiled":
        model = compile_for(device, model)
    guard = drilled(out, "site=scores:forward,step=0,value=bit:0", tensors(device, 70), model)
    found = [(f["verdict"], f["wrong_passes"]) for f in guard.findings if f["sensor"] == "scores"]
    assert found == [("corruption", ["forward"])]


def test_compiled_micro_batches_in_flight_are_no_fault(out, device):
    model = compile_for(device, Checkpointed())
    with watching(out, attention="fused") as guard:
        for _ in range(3):
            batches = [[t.requires_grad_() for t in tensors(device, 70)[:3]] for _ in range(2)]
            for result in [model(*batch) for batch in batches]:
                result.sum().backward()
            guard.step()
            guard.verify()
    assert not guard.findings
    assert scores_coverage(guard)["checked"] == 6
    assert guard.report()["dismissed"] == 1


def test_the_launcher_routes_a_first_call_and_stops_the_job(out, command):
    script = command.script(
        """
        import torch
        q = torch.randn(1, 2, 70, 64, dtype=torch.bfloat16, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()
        """
    )
    options = (
        "--attention",
        "fused",
        "--budget",
        "full",
        "--inject",
        "site=scores,step=0,value=bit:0",
    )
    assert command("run", "--out", out, *options, "--", *script).returncode == 17
    assert [finding["sensor"] for finding in read_report(out)["findings"]] == ["scores"]


def test_attention_that_was_compiled_before_the_guard_is_routed_when_compiled_again(command):
    script = command.script("""
        import torch, aegis_sdc

        def step():
            torch.compiler.reset()
            attend = torch.nn.functional.scaled_dot_product_attention
            x = torch.randn(1, 1, 8, 64, dtype=torch.bfloat16, requires_grad=True)
            torch.compile(lambda x: attend(x, x, x), backend="aot_eager")(x).sum().backward()

        step()
        with aegis_sdc.protect("run", budget="full", attention="fused") as guard:
            step()
        print(guard.report()["coverage"]["scores"]["checked"])
    """)
    done = subprocess.run(script, cwd=command.folder, capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
