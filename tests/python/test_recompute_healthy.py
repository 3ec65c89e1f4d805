"""Programs that do not repeat themselves are told so once, and no device is blamed."""

import contextlib
import ctypes
import gc
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import checkpoint as ckpt

from recompute_support import FORMS, LATE, Flip, Stack, coverage, findings, mlp, run
from support import same_state, watching

BOTH = pytest.mark.parametrize("form", ["non-reentrant", "reentrant"])


class Sometimes(nn.Module):
    """Applies `change` in the given calls, of which a step makes two."""

    def __init__(self, change, calls):
        super().__init__()
        self.count = 0
        self.act = lambda x, call: change(x) if call in calls else x

    def forward(self, x):
        self.count += 1
        return self.act(x, self.count - 1)


class DelayedScaling(nn.Module):
    """Rounds with a scale from its history, which moves only when a new maximum arrives."""

    def __init__(self, spike):
        super().__init__()
        self.register_buffer("amax", torch.tensor(100.0))
        self.spike, self.count = spike, 0

    def forward(self, x):
        scale = 448 / self.amax
        if self.count == self.spike:
            self.amax.data.mul_(1.7)
        self.count += 1
        return x + ((x.detach() * scale).to(torch.float8_e4m3fn).float() / scale - x.detach())


def the_one_cause(guard):
    (finding,) = guard.findings
    assert finding["verdict"] == "unrepeatable"
    return finding["cause"]


@BOTH
def test_dropout_that_is_not_restored(out, device, form):
    def attempt():
        torch.manual_seed(0)
        blocks = mlp(nn.Dropout(0.5)), mlp(nn.Dropout(0.5))
        return run(Stack(form, *blocks, preserve_rng_state=False).to(device), 4)

    plain = attempt()
    with watching(out) as guard:
        assert same_state(attempt(), plain)
    assert "preserve_rng_state=False, so the gradients are wrong" in the_one_cause(guard)
    assert coverage(guard)["unchecked"] == {"unrepeatable": 6}


def test_an_unrepeatable_outer_segment_does_not_spoil_saved_inputs(out, device):
    def nested(block, x):
        def body(y):
            return FORMS["non-reentrant"](block, nn.functional.dropout(y))

        return ckpt.checkpoint(body, x, use_reentrant=False, preserve_rng_state=False)

    with watching(out) as guard:
        run(Stack(nested, mlp()).to(device), 4)
    assert "random" in the_one_cause(guard)


@BOTH
@pytest.mark.parametrize("spike", [0, 2 * LATE])
def test_a_scale_history_that_is_not_restored(out, device, form, spike):
    with watching(out) as guard:
        run(Stack(form, mlp(DelayedScaling(spike))).to(device), LATE + 6)
    assert "DelayedScaling.amax" in the_one_cause(guard)
    assert "gradients are wrong" in the_one_cause(guard)


@BOTH
@pytest.mark.parametrize("source", ["torch", "python", "numpy"])
@pytest.mark.parametrize(
    "calls",
    [range(2 * LATE, 999), (2 * LATE, 2 * LATE + 1), (2 * LATE,)],
    ids=["from then on", "once", "in one pass"],
)
def test_noise_late_in_the_run(out, device, form, source, calls):
    own = torch.Generator(device)
    noise = {
        "torch": lambda x: x + torch.randn(x.shape, generator=own, device=device),
        "python": lambda x: x + random.random(),
        "numpy": lambda x: x + np.random.rand(),
    }[source]
    with watching(out) as guard:
        run(Stack(form, mlp(Sometimes(noise, calls))).to(device), LATE + 6)
    assert "random numbers" in the_one_cause(guard)


@pytest.fixture
def racing_index_add():
    """Below the hooks, `index_add` is off by round-off in the calls that the test lists."""
    from aegis_sdc.pytorch.sensors.recompute import operators

    def make(calls):
        count = iter(range(10**6))

        def racing(_keyset, total, index, source):
            with torch._C._DisableTorchDispatch():
                result = total + torch.zeros_like(total).copy_(source[index])
            return result * (1 + 2**-20) if next(count) in calls else result

        kernel = operators._pairing("aten::index_add", False, racing)

        def add(x):
            index = torch.arange(len(x), device=x.device)
            return x + kernel(None, torch.zeros_like(x), index, x.detach())

        return add

    return make


@BOTH
def test_atomics_that_rarely_race(out, device, form, racing_index_add):
    block = mlp(Sometimes(racing_index_add({2 * LATE}), range(999)))
    with watching(out) as guard:
        run(Stack(form, block).to(device), LATE + 6)
    assert "aten::index_add gave two results" in the_one_cause(guard)


@pytest.mark.parametrize(("place", "verdict"), [(1, "suspect"), (3, "corruption")])
def test_an_unordered_operator_is_cleared_only_if_it_repeated(out, device, place, verdict):
    def route(x):
        return x.index_add(1, x[0].topk(4).indices, x[:, :4])

    block = mlp(Sometimes(route, range(999)), nn.GELU())
    block[place].register_forward_hook(Flip(2 * LATE))
    with watching(out) as guard:
        run(Stack("non-reentrant", block).to(device), LATE + 4)
    assert findings(guard) == [(verdict, LATE)]


def test_checkpoint_error_passes_through(out, device):
    block = mlp(Sometimes(lambda x: x[:4], {1})).to(device)
    with watching(out) as guard, pytest.raises(ckpt.CheckpointError):
        run(Stack("non-reentrant", block), 1)
    assert "differ in shape" in the_one_cause(guard)


@BOTH
def test_a_site_that_never_matches(out, device, form):
    with watching(out) as guard:
        run(Stack(form, mlp(Sometimes(lambda x: x + 1, range(0, 99, 2)))).to(device), 12)
    assert "never matched" in the_one_cause(guard)


@BOTH
def test_inputs_that_are_saved_with_loss(out, device, form):
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
    with watching(out) as guard, hooks:
        run(Stack(form, mlp()).to(device), 12)
    assert "stores it with loss" in the_one_cause(guard)


@BOTH
def test_an_input_that_comes_back_with_other_strides(out, device, form):
    x = torch.randn(16, 8, device=device).T.requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved)
    with watching(out) as guard:
        with hooks:
            y = FORMS[form](lambda z: (z * 2).square(), x)
        y.sum().backward()
    assert (guard.findings, coverage(guard)["checked"]) == ([], 1)


@BOTH
def test_a_buffer_that_every_step_reuses_is_not_corruption(out, device, form):
    with watching(out) as guard:
        run(Stack(form, mlp()).to(device), 12, 5, lambda _, batch: batch.data.add_(1))
    assert {verdict for verdict, _ in findings(guard)} <= {"suspect", "unrepeatable"}


@BOTH
def test_a_weight_that_is_written_between_the_passes(out, device, form):
    model = Stack(form, mlp()).to(device)

    def write(step, _batch):
        if step == LATE:
            with torch.no_grad():
                model.blocks[0][0].bias.add_(1)

    with watching(out) as guard:
        run(model, LATE + 6, before_backward=write)
    assert "a weight" in the_one_cause(guard)


def test_hooked_operators_behave_as_before_inside_a_segment(out, device):
    def body(x):
        y = x.clone()
        y[y > 1] = 0.5
        y[torch.tensor([0, 0]), 1] = 2
        y = y.scatter(1, torch.randperm(16, device=device)[None], 1.5).cumsum(0).sort(1).values
        picks = torch.multinomial(y.detach().abs() + 1, 2) + torch.randint(9, (1,), device=device)
        z = torch.complex(y, y.flip(0))
        square = (z.T @ z).real + (z.T.conj() @ z).imag
        return y @ square * torch.normal(picks.float().mean(), 1.0) + y.median()

    def attempt():
        torch.manual_seed(0)
        return run(
            Stack("non-reentrant", nn.Sequential(mlp(), Sometimes(body, range(99)))).to(device), 1
        )

    plain = attempt()
    with watching(out) as guard:
        assert same_state(attempt(), plain)
    assert guard.findings == []
    assert coverage(guard)["checked"] == 1


def bytes_in_use():
    """By the allocators' own counts. The resident size also moves with the kernel's huge pages."""

    class Usage(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Usage
    gc.collect()
    counts = mallinfo2().counts
    mapped, in_heap, largest_python_block = counts[4], counts[7], 512
    return mapped + in_heap + largest_python_block * sys.getallocatedblocks()


@BOTH
def test_forward_passes_without_a_backward_leak_nothing(out, device, form):
    x = torch.randn(2, device=device, requires_grad=True)

    def forwards(count):
        for _ in range(count):
            FORMS[form](lambda y: y.sin().sin(), x, preserve_rng_state=False)
        return bytes_in_use()

    with watching(out) as guard:
        before = forwards(500)
        assert forwards(4000) - before < 1 << 20
        activation = x * 2
        alive = weakref.ref(activation)
        FORMS[form](torch.sin, activation)
        del activation
        assert alive() is None
    assert coverage(guard)["unchecked"] == {"never recomputed": 4501}


def test_a_parameter_among_the_arguments_is_compared_alike_in_both_passes(out, device):
    weight = nn.Parameter(torch.randn(16, 16, device=device))
    with watching(out) as guard:
        for _ in range(4):
            x = torch.randn(8, 16, device=device, requires_grad=True)
            FORMS["reentrant"](lambda v, w: (v @ w).tanh(), x, weight).sum().backward()
            guard.step()
    assert (guard.findings, guard.report()["coverage"]["recompute"]["checked"]) == ([], 4)


def test_lossy_saving_that_starts_late_is_not_blamed_on_the_device(out, device):
    block = mlp().to(device)
    lossy = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
    with watching(out) as guard:
        for step in range(LATE + 15):
            x = torch.randn(8, 16, device=device, requires_grad=True)
            with lossy if step >= LATE else contextlib.nullcontext():
                y = FORMS["non-reentrant"](block, x)
            y.sum().backward()
            guard.step()
    assert {finding["verdict"] for finding in guard.findings} <= {"suspect", "unrepeatable"}


def test_an_input_that_comes_back_in_another_layout_is_not_blamed_on_the_device(out, device):
    dense = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x)
    with watching(out) as guard, dense:
        for step in range(LATE + 15):
            x = torch.randn(200, 200, device=device, requires_grad=True)
            FORMS["reentrant"](
                lambda v: v.sum(0).sin(), x.T if step == LATE else x
            ).sum().backward()
            guard.step()
    assert {finding["verdict"] for finding in guard.findings} <= {"unrepeatable"}
