"""The fused kernels compute attention, and healthy calls raise nothing."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from aegis_sdc import fused_attention, protect
from aegis_sdc.pytorch.sensors.scores import trial
from fused_support import both_passes, is_quiet, repeatable, scores_coverage, sdpa, tensors
from support import llama, same_bits, same_state, train, watching


def starts_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(257, 257, 64), (129, 63, 128), (3, 200, 64), (128, 128, 128)]
)
def test_errors_are_at_most_twice_pytorchs(out, device, dtype, causal, queries, keys, width):
    given = tensors(device, queries, keys, width, dtype, batch=2, heads=(2, 1))
    exact = both_passes(sdpa, [tensor.double() for tensor in given], is_causal=causal)
    theirs = both_passes(sdpa, given, is_causal=causal)
    with watching(out) as guard:
        ours = both_passes(fused_attention, given, is_causal=causal)
    for x, y, z in zip(ours, theirs, exact, strict=True):
        assert (x - z).norm() <= 2 * (y - z).norm()
        assert (x - z).abs().max() <= 2 * (y - z).abs().max()
    assert is_quiet(guard)
    assert scores_coverage(guard)["checked"] == 1


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_are_those_computed_alone(out, device, causal):
    queries, keys = [130, 0, 1, 7, 67], [130, 4, 9, 0, 200]
    given = tensors(device, sum(queries) + 5, sum(keys) + 3)
    starts = {"query_starts": starts_of(queries, device), "key_starts": starts_of(keys, device)}
    with watching(out) as guard:
        packed = both_passes(fused_attention, given, is_causal=causal, **starts)
    assert is_quiet(guard)
    expected = [torch.zeros_like(result) for result in packed]
    for rows, cols in zip(*(itertools.pairwise(s.tolist()) for s in starts.values()), strict=True):
        if rows[0] < rows[1] and cols[0] < cols[1]:
            parts = [
                t[:, :, slice(*s)] for t, s in zip(given, (rows, cols, cols, rows), strict=True)
            ]
            alone = both_passes(fused_attention, parts, is_causal=causal)
            for whole, part, span in zip(expected, alone, (rows, rows, cols, cols), strict=True):
                whole[:, :, slice(*span)] = part
    assert same_state(repeatable(packed), repeatable(expected))


def test_neither_checks_nor_threads_nor_layout_change_a_bit(out, device):
    given = tensors(device, 300)
    plain = repeatable(both_passes(fused_attention, given, is_causal=True))
    odd = [t.transpose(2, 3).contiguous().transpose(2, 3) for t in given]
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with watching(out) as guard:
            for each in (given, odd):
                assert same_state(
                    plain, repeatable(both_passes(fused_attention, each, is_causal=True))
                )
    finally:
        torch.set_num_threads(threads)
    assert is_quiet(guard)


HOSTILE = {
    "zeros": lambda q, k, v, g: (0 * q, 0 * k, 0 * v, 0 * g),
    "equal keys": lambda q, k, v, g: (q, k[:, :1, :1].expand_as(k), v, g),
    "equal values": lambda q, k, v, g: (q, k, v[:, :, :1].expand_as(v), g),
    "offset": lambda q, k, v, g: (q + 3, k + 30, v + 100, g + 1),
    "sharp": lambda q, k, v, g: (30 * q, 30 * k, v, g),
    "huge scores": lambda q, k, v, g: (1e4 * q, 1e4 * k, v, g),
    "tiny gradient": lambda q, k, v, g: (q, k, v, 1e-22 * g),
    "huge gradient": lambda q, k, v, g: (q, k, v, 1e22 * g),
    "overflow": lambda q, k, v, g: (1e25 * q, 1e25 * k, v, g),
    "subnormal": lambda q, k, v, g: (1e-39 * q, k, 1e-39 * v, g),
    "nan": lambda q, k, v, g: (q, k.where(k < 3, torch.nan), v, g),
    "infinite gradient": lambda q, k, v, g: (q, k, v, g.where(g < 3, torch.inf)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_inputs_give_no_finding(out, device, case, dtype):
    given = HOSTILE[case](*tensors(device, dtype=dtype, heads=(2, 1)))
    with watching(out) as guard:
        both_passes(fused_attention, given, is_causal=True)
    assert not guard.findings
    assert scores_coverage(guard)["checked"] == 1


def test_wrong_arguments_are_named(device):
    q, k, v, _ = tensors(device, 8)
    with pytest.raises(ValueError, match="bf16 or fp16"):
        fused_attention(q.float(), k.float(), v.float())
    with pytest.raises(ValueError, match="64 or 128"):
        fused_attention(q[..., :32], k[..., :32], v[..., :32])
    with pytest.raises(ValueError, match="int32"):
        fused_attention(q, k, v, query_starts=torch.tensor([0, 8], device=device))
    grad = torch.autograd.grad(
        fused_attention(q.requires_grad_(), k, v).sum(), q, create_graph=True
    )
    with pytest.raises(RuntimeError, match="second derivative"):
        grad[0].sum().backward()


@pytest.mark.parametrize("starts", [[0, 9], [-1, 8], [0, 6, 3, 8], [0]])
def test_wrong_offsets_in_host_memory_are_refused(starts):
    starts = torch.tensor(starts, dtype=torch.int32)
    with pytest.raises(ValueError, match="cannot take this call"):
        fused_attention(*tensors("cpu", 8)[:3], query_starts=starts)


def test_only_a_guard_that_asks_changes_the_kernel(out, device):
    given = tensors(device)
    own, fused = both_passes(sdpa, given), both_passes(fused_attention, given, is_causal=True)
    assert not same_bits(own[2], fused[2])
    with watching(out, attention="fused"):
        assert same_bits(both_passes(sdpa, given)[2], fused[2])
        with torch.autocast(device, torch.bfloat16):
            assert same_bits(sdpa(*(tensor.float() for tensor in given[:3])), fused[0])
    assert same_bits(both_passes(sdpa, given)[2], own[2])
    with watching(out):
        assert same_bits(both_passes(sdpa, given)[2], own[2])


def test_other_calls_fall_back_and_are_counted(out, device):
    def by_math(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(*inputs)

    def with_dropout(*inputs):
        torch.manual_seed(1)
        return sdpa(*inputs, dropout_p=0.1)

    mask = torch.rand(40, 40, device=device) < 0.9
    calls = {
        "a mask or bias": (sdpa, tensors(device, 40), {"attn_mask": mask, "is_causal": False}),
        "dropout": (with_dropout, tensors(device, 40), {}),
        "not bf16 or fp16": (sdpa, tensors(device, 40, dtype=torch.float32, heads=(2, 2)), {}),
        "heads not of 64 or 128 channels": (sdpa, tensors(device, 40, width=32), {}),
        "another back end was asked for": (by_math, tensors(device, 40), {}),
    }
    expected = [both_passes(f, given, **options) for f, given, options in calls.values()]
    with watching(out, attention="fused") as guard:
        for (f, given, options), wanted in zip(calls.values(), expected, strict=True):
            assert same_state(repeatable(both_passes(f, given, **options)), repeatable(wanted))
    assert scores_coverage(guard)["unchecked"] == {f"fell back: {why}": 1 for why in calls}
    assert guard.report()["coverage"]["attention"]["checked"] >= 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_fallback_counts_once(out, device, reentrant):
    given = tensors(device, 40, width=32)
    with watching(out, attention="fused") as guard:
        both_passes(lambda *inputs: checkpoint(sdpa, *inputs, use_reentrant=reentrant), given)
    assert scores_coverage(guard)["seen"] == 1


def test_kernels_that_disagree_with_pytorchs_are_not_used(out, device, monkeypatch):
    right = trial.pytorch_results
    monkeypatch.setattr(trial, "outcomes", {})
    monkeypatch.setattr(trial, "pytorch_results", lambda *a: [1.05 * t for t in right(*a)])
    given = tensors(device)
    own = both_passes(sdpa, given)
    with watching(out, attention="fused") as guard:
        assert same_bits(both_passes(sdpa, given)[2], own[2])
        packed = both_passes(
            fused_attention, given, is_causal=True, query_starts=starts_of([150], device)
        )
        halves = fused_attention(
            *given[:3], is_causal=True, query_starts=starts_of([75, 75], device)
        )
    assert same_bits(packed[2], own[2])
    assert same_bits(halves[:, :, 75:], sdpa(*(tensor[:, :, 75:] for tensor in given[:3])))
    assert scores_coverage(guard)["checked"] == 0
    assert "differs from PyTorch's" in str(guard.report()["warnings"])


def test_training_follows_pytorchs_kernel_whatever_is_sampled(out, device):
    def weights(**options):
        with protect(out, **options) as guard:
            state = train(llama(device, num_attention_heads=2, num_key_value_heads=1), 4, batch=2)
        assert not guard.findings
        return state

    own, fused = weights(), weights(attention="fused", budget="full")
    start = llama(device, num_attention_heads=2, num_key_value_heads=1).parameters()
    for before, x, y in zip(start, own, fused, strict=False):
        assert (x - y).norm() < 0.2 * (x - before).norm()
    assert device == "cuda" or same_state(fused, weights(attention="fused", budget="0.4%"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_take_the_same_draw_under_checkpointing(out, device, reentrant):
    given = tensors(device, 40)
    with protect(out, budget="1%", attention="fused") as guard:
        for _ in range(40):
            both_passes(lambda *inputs: checkpoint(sdpa, *inputs, use_reentrant=reentrant), given)
            guard.step()
    assert is_quiet(guard)
    assert scores_coverage(guard)["seen"] == 40
    assert set(scores_coverage(guard)["unchecked"]) <= {"not sampled"}


def test_a_pass_outside_the_guard_goes_unchecked(out, device):
    q, k, v, _ = tensors(device, 40)
    early = fused_attention(q.requires_grad_(), k, v)
    with watching(out) as guard:
        early.sum().backward()
        late = fused_attention(q, k, v)
    late.sum().backward()
    assert scores_coverage(guard)["unchecked"] == {"its forward pass is unknown": 1}
