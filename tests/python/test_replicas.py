"""Faults that part one rank from its peers: the replica and outlier sensors."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import aegis_sdc
from aegis_sdc import _native
from ranks_support import Rank, average_gradients, backward, mlp, summary, traffic, train, verdicts


class OwnAdam(torch.optim.Adam):
    """Stands for an optimizer of another package, which may leave weights in motion."""

    def step(self, closure=None):
        return super().step(closure)


def data_parallel(me, steps=8, stack="ddp", **options):
    guard = me.protect(**options)
    model, reduce = mlp().to(me.device), lambda step: None
    if stack == "hsdp":
        mesh = init_device_mesh("cpu", (me.world // 2, 2), mesh_dim_names=("replicate", "shard"))
        fully_shard(model, mesh=mesh)
    elif stack == "dtensor":
        mesh = init_device_mesh("cpu", (me.world,))
        model = distribute_module(
            model,
            mesh,
            input_fn=lambda _, inputs, mesh: distribute_tensor(inputs[0], mesh, [Replicate()]),
            output_fn=lambda _, output, mesh: output.to_local(),
        )
    elif stack == "by hand":
        reduce = lambda step: average_gradients(model)  # noqa: E731
    else:
        model = DistributedDataParallel(model)
    kind = OwnAdam if stack == "own optimizer" else torch.optim.Adam
    train(me, model, kind(model.parameters(), 1e-2), range(steps), reduce)
    return summary(guard)


@pytest.mark.parametrize(
    ("stack", "world", "value"),
    [
        ("ddp", 3, "bit:0"),
        ("by hand", 3, "nan"),
        ("own optimizer", 3, "add:0.01"),
        ("dtensor", 3, "sign"),
        ("hsdp", 6, "bit:22"),
    ],
)
def test_a_majority_names_the_odd_rank_and_the_step(jobs, tmp_path, stack, world, value):
    inject = f"site=weight,step=4,rank=1,value={value}"
    outcome = jobs.run(data_parallel, world, tmp_path, stack=stack, inject=inject)
    assert verdicts(outcome) == [("corruption", 1, 4)]
    (finding,) = outcome.results[1]["findings"]
    assert finding["sensor"] == "replica"
    assert finding["layer"].endswith((".weight", ".bias"))
    assert finding["other_ranks"] == ([3, 5] if stack == "hsdp" else [0, 2])
    assert finding["last_clean"]["step"] == 3


def test_two_replicas_are_both_named_and_neither_is_blamed(jobs, tmp_path, device):
    inject = "site=weight,step=2,rank=1"
    outcome = jobs.run(data_parallel, 2, tmp_path, device=device, inject=inject)
    assert verdicts(outcome) == [("corruption", 0, 2), ("corruption", 1, 2)]
    report = json.loads(_native.read_report(outcome.out))
    assert [(each["drill"], each["blame"]) for each in report["findings"]] == [
        (True, "unclear")
    ] * 2


def test_a_fault_in_the_last_step_is_found_at_the_close(jobs, tmp_path):
    outcome = jobs.run(data_parallel, 3, tmp_path, steps=4, inject="site=weight,step=3,rank=2")
    assert verdicts(outcome) == [("corruption", 2, 3)]


def test_rotation_finds_a_fault_within_two_cycles(jobs, tmp_path):
    inject = "site=weight,step=20,rank=0"
    outcome = jobs.run(data_parallel, 3, tmp_path, steps=53, budget="1.6%", inject=inject)
    ((verdict, rank, step),) = verdicts(outcome)
    assert (verdict, rank) == ("corruption", 0)
    assert 20 - 16 < step <= 20 <= outcome.results[0]["findings"][0]["seen_at_step"]
    # Three surveys, and then each of the four parameters once in 16 steps.
    assert outcome.results[1]["coverage"]["replica"]["routes"] == {"in rotation": 12 + 13}


def two_optimizers(me):
    guard = me.protect(budget="12.5%")
    model = DistributedDataParallel(mlp())
    optimizers = [torch.optim.Adam(model.module[index].parameters()) for index in (0, 2)]
    for step in range(10):
        backward(me, model, step)
        if (step, me.rank) == (6, 2):
            model.module[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 20
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return summary(guard)


def test_each_optimizer_is_compared_before_its_gradients_are_cleared(jobs, tmp_path):
    outcome = jobs.run(two_optimizers, 3, tmp_path)
    assert [each[:2] for each in verdicts(outcome)] == [("corruption", 2)]
    assert outcome.results[2]["findings"][0]["layer"] == "module.0.weight"


def faulty_reduction(me):
    guard = me.protect()
    model = DistributedDataParallel(mlp())

    def spoil(step):
        if (step, me.rank) == (4, 2):
            model.module[0].weight.grad[3, 5] *= -8

    train(me, model, torch.optim.Adam(model.parameters(), 1e-2), range(7), spoil)
    return summary(guard)


def test_one_wrong_all_reduce_is_found(jobs, tmp_path):
    assert verdicts(jobs.run(faulty_reduction, 3, tmp_path)) == [("corruption", 2, 4)]


def far_replicas(me):
    """Three models, on ranks that lie three apart, which no neighbour in the whole job does."""
    guard = me.protect(inject="site=weight,step=4,rank=4")
    group, _ = dist.new_subgroups_by_enumeration([range(first, 12, 3) for first in range(3)])
    model = DistributedDataParallel(mlp(me.rank % 3), process_group=group)
    train(me, model, torch.optim.SGD(model.parameters(), 0.1), range(6))
    guard.verify()
    return {"traffic": traffic()} | summary(guard)


def test_a_large_job_finds_replicas_through_their_group(jobs, tmp_path):
    outcome = jobs.run(far_replicas, 12, tmp_path)
    assert verdicts(outcome) == [("corruption", 4, 4)]
    assert outcome.results[4]["findings"][0]["other_ranks"] == [1, 7, 10]
    for rank, result in enumerate(outcome.results):
        # The odd parameter has no replica left in the last step.
        assert result["coverage"]["replica"]["checked"] == 6 * 4 - (rank == 4)
        # In each step: fingerprints to at most 8 + 3 ranks, and residuals to at most 8.
        assert result["traffic"]["messages"] <= 6 * 19


def test_a_rank_whose_residuals_stand_out_is_suspect(jobs, tmp_path, device):
    inject = "site=matmul:forward,always,step=2,rank=1,value=add:0.1"
    outcome = jobs.run(data_parallel, 3, tmp_path, device=device, inject=inject)
    assert set(verdicts(outcome, "outlier")) == {("suspect", 1, 2)}
    assert {rank for _, rank, _ in verdicts(outcome)} == {1}
    for finding in outcome.results[1]["findings"]:
        if finding["sensor"] == "outlier":
            assert finding["part"] == "forward"
            assert 0 < 100 * finding["peers_p90"] < finding["residual_over_tolerance"]


def unlike_data(me):
    """Each rank's round-off is as unlike the others' as data can make it."""
    guard = me.protect()
    data = [
        lambda: torch.zeros(64, 2048),
        lambda: torch.full((64, 2048), 0.1),
        lambda: torch.randn(64, 2048) * torch.logspace(-20, 12, 2048),
        lambda: torch.randn(64, 1).expand(64, 2048) * 1e-36,
    ]
    weight = torch.full((2048, 64), 0.3)
    for _ in range(5):
        # Each rank is the odd one out at one site, among peers whose residual is zero.
        for site, dtype in enumerate((torch.float32, torch.bfloat16)):
            for odd in range(me.world):
                rows = data[me.rank if odd == me.rank else 0]()
                rows.to(dtype) @ weight[:, : 32 + 8 * odd + site].to(dtype)
        guard.step()
    return summary(guard)


def test_healthy_ranks_with_unlike_data_are_no_outliers(jobs, tmp_path):
    outcome = jobs.run(unlike_data, 4, tmp_path)
    assert verdicts(outcome) == []
    assert all(result["coverage"]["outlier"]["checked"] == 5 * 8 for result in outcome.results)


def test_a_lone_process_fires_the_drill_and_opens_no_link(out):
    with aegis_sdc.protect(out, budget="full", inject="site=weight,step=1,value=nan") as guard:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            backward(Rank(0, 1, "", 0), model, step)
            optimizer.step()
        assert traffic() == {"messages": 0, "bytes": 0, "peers": 0}
    assert sum(int(weight.isnan().sum()) for weight in model.parameters()) == 1
    assert "replica" not in guard.report()["coverage"]
