"""Under the gate, a step with a wrong result is applied on no rank."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import aegis_sdc
from aegis_sdc.guard import WrongResult
from aegis_sdc.pytorch import runtime
from ranks_support import Rank, backward, mlp, summary, train
from support import same_state

FAULTY_STEP = 3
KINDS = ("plain", "fused", "several", "uneven optimizers", "scaler", "closure", "lbfgs")


def state_of(model, optimizers):
    entries = (entry for each in optimizers for entry in each.state.values())
    state = [value for entry in entries for value in entry.values() if torch.is_tensor(value)]
    return [tensor.detach().clone() for tensor in (*model.parameters(), *state)]


def stopped_state(me, kind, model):
    """The step that was stopped, and whether the state is that of the step before."""
    parameters = list(model.parameters())
    if kind == "several" or (kind == "uneven optimizers" and me.rank == 0):
        optimizers = [torch.optim.Adam(parameters[:2]), torch.optim.Adam(parameters[2:])]
    elif kind == "lbfgs":
        optimizers = [torch.optim.LBFGS(parameters, max_iter=1)]
    else:
        optimizers = [torch.optim.AdamW(parameters, fused=kind == "fused")]
    scaler = torch.amp.GradScaler(me.device, enabled=kind == "scaler")
    step, clean = 0, []

    def closure():
        model.zero_grad()
        loss = model(me.batch(step)).square().mean()
        scaler.scale(loss).backward()
        return loss

    with pytest.raises(WrongResult):  # noqa: PT012
        while step <= FAULTY_STEP:
            clean = state_of(model, optimizers)
            if kind == "closure":
                optimizers[0].step(closure=closure)
            elif kind == "lbfgs":
                optimizers[0].step(closure)
            else:
                closure()
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
            step += 1
    return [step, same_state(clean, state_of(model, optimizers))]


def gated(me):
    results = {}
    for kind in KINDS:
        # In the backward pass no rank is stopped before it has joined the all-reduce.
        inject = f"site=matmul:wgrad,step={FAULTY_STEP},rank=2,value=add:0.1"
        guard = me.protect(on_sdc="stop", gate=True, inject=inject)
        results[kind] = stopped_state(me, kind, DistributedDataParallel(mlp().to(me.device)))
        with pytest.raises(WrongResult):
            guard.close()
        results[kind] += [len(guard.findings), list(guard.report()["warnings"])]
    return results


def test_every_rank_keeps_the_last_clean_state(jobs, tmp_path, device):
    for rank, results in enumerate(jobs.run(gated, 3, tmp_path, device=device).results):
        assert results == {kind: [FAULTY_STEP, True, int(rank == 2), []] for kind in KINDS}


def slow_to_find(me):
    """No collective joins the ranks, and the faulty one is late, two levels down the tree."""
    guard = me.protect(on_sdc="stop", gate=True, inject="site=matmul,step=3,rank=5,value=add:1")
    model = mlp()
    model.register_forward_pre_hook(lambda *_: time.sleep(0.1 if me.rank == 5 else 0))
    result = stopped_state(me, "plain", model)
    with pytest.raises(WrongResult):
        guard.close()
    return result


def test_ranks_that_are_ahead_wait_for_the_verdict(jobs, tmp_path):
    assert jobs.run(slow_to_find, 6, tmp_path).results == [[FAULTY_STEP, True]] * 6


def irregular(me):
    os.environ["AEGIS_SDC_GATE_SECONDS"] = "600"
    guard = me.protect(gate=True)
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    with Join([model]):
        train(me, model, optimizer, range(2 + me.rank))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(me.batch(step)).sum()).backward()
        if (step, me.rank) == (1, 1):
            model.module[0].bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    return summary(guard)["warnings"]


def test_the_gate_does_not_wait_for_a_joined_rank_or_a_scaler_that_skips(jobs, tmp_path):
    assert jobs.run(irregular, 2, tmp_path).results == [[], []]


def unannounced(me, how):
    os.environ["AEGIS_SDC_GATE_SECONDS"] = "600" if how == "dies" else "0.3"
    guard = me.protect(gate=True)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        backward(me, model, step)
        if (me.rank, how, step) == (0, "dies", 2):
            os._exit(9)
        if me.rank != 0 or how == "dies":
            optimizer.step()
    if how != "dies":
        dist.barrier()
    return summary(guard)["warnings"]


def test_a_dead_rank_does_not_hold_the_gate(jobs, tmp_path):
    outcome = jobs.run(unannounced, 2, tmp_path, may_fail=True, how="dies")
    assert outcome.codes == [9, 0]
    assert "a rank has ended" in outcome.results[1][0]


def test_the_gate_gives_up_on_a_rank_that_never_steps(jobs, tmp_path):
    first, second = jobs.run(unannounced, 2, tmp_path, how="stays away").results[1]
    assert "stayed away for 0.3 s" in first
    assert "no longer waits" in second


class Checkpointed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(0), mlp(1)

    def forward(self, rows):
        return checkpoint(self.second, self.first(rows), use_reentrant=False)


@pytest.mark.parametrize("site", ["saved", "recompute", "matmul:forward"])
def test_one_process_stops_at_once(out, site):
    inject = f"site={site},step={FAULTY_STEP}"
    guard = aegis_sdc.protect(out, budget="full", gate=True, inject=inject)
    assert stopped_state(Rank(0, 1, "", 0), "plain", Checkpointed()) == [FAULTY_STEP, True]
    with pytest.raises(WrongResult):
        guard.close()
    assert {(each["verdict"], each["step"]) for each in guard.findings} == {
        ("corruption", FAULTY_STEP)
    }


def test_updates_that_the_gate_cannot_hold_are_stated(out):
    with aegis_sdc.protect(out, gate=True) as guard:
        model = mlp()
        optimizer = torch.optim.SGD([model[0].weight], 0.1)
        model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        backward(Rank(0, 1, "", 0), model, 0)
    assert "inside the backward pass" in summary(guard)["warnings"][0]

    with aegis_sdc.protect(out, gate=True) as guard:
        backward(Rank(0, 1, "", 0), mlp(), 0)
        guard.step()
    assert "no torch.optim optimizer" in summary(guard)["warnings"][0]


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan"])
def test_a_bad_limit_fails_at_the_start(out, monkeypatch, seconds):
    monkeypatch.setenv("AEGIS_SDC_GATE_SECONDS", seconds)
    with pytest.raises(ValueError, match=seconds):
        aegis_sdc.protect(out, gate=True)
    assert runtime.active is None
