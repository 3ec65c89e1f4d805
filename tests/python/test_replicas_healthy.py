"""Programs whose ranks part, or were never equal. Two ranks are the hard case: no majority."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from ranks_support import average_gradients, backward, mlp, summary, train
from support import same_state

STEPS = range(12)
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def synchronous(me, event=lambda step, model, optimizer: None, model=None):
    """Hand-written data parallelism. `event` comes between the all-reduce and the update."""
    model = model or mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def before_update(step):
        average_gradients(model)
        event(step, model, optimizer)

    train(me, model, optimizer, STEPS, before_update)
    return model


@program
def sharded(me):
    model = fully_shard(mlp())
    train(me, model, torch.optim.Adam(model.parameters()), STEPS)


@program
def pipeline_stages_that_start_equal(me):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in STEPS:
        optimizer.param_groups[0]["lr"] = 0 if step < 4 else 1e-2
        rows = me.batch(step)
        if me.rank > 0:
            dist.recv(rows, me.rank - 1)
        result = model(rows)
        if me.rank + 1 < me.world:
            dist.send(result.detach(), me.rank + 1)
        result.sum().backward()
        optimizer.step()


@program
def different_models(me):
    model = torch.nn.Sequential(*mlp(), *(torch.nn.LayerNorm(16) for _ in range(me.rank)))
    train(me, model, torch.optim.Adam(model.parameters()), STEPS)


def local_sgd(me, model, local):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in STEPS:
        optimizer.zero_grad()
        backward(me, model, step)
        if not local(step):
            average_gradients(model)
        optimizer.step()
        if step % 4 == 3:
            for parameter in model.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= me.world


@program
def local_sgd_after_a_warm_up(me):
    local_sgd(me, mlp(), lambda step: step >= 5)


@program
def local_sgd_of_one_matrix(me):
    local_sgd(me, mlp()[:1].apply(lambda m: setattr(m, "bias", None)), lambda step: step >= 5)


@program
def one_local_step(me):
    local_sgd(me, mlp(), lambda step: step == 5)


@program
def one_rank_lowers_one_learning_rate(me):
    model = mlp()
    optimizer = torch.optim.Adam([{"params": [each]} for each in model.parameters()], 1e-2)

    def before_update(step):
        average_gradients(model)
        if (step, me.rank) == (5, 1):
            optimizer.param_groups[2]["lr"] /= 2

    train(me, model, optimizer, STEPS, before_update)


@program
def one_rank_clips_by_itself(me):
    def clip(step, model, _):
        if (step, me.rank) == (5, 1):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    synchronous(me, clip)


@program
def one_rank_loads_one_tensor(me):
    def load(step, model, _):
        if (step, me.rank) == (5, 0):
            model.load_state_dict({"2.bias": torch.ones(16)}, strict=False)

    synchronous(me, load)


@program
def one_rank_loads_unseen_and_broadcasts_later(me):
    def load(step, model, _):
        for parameter in model.parameters():
            if (step, me.rank) == (5, 0):
                parameter.data.fill_(0.1)
            if step == 7:
                dist.broadcast(parameter.data, 0)

    synchronous(me, load)


@program
def a_private_parameter_is_first_used_late(me):
    model, private = mlp(), torch.nn.Parameter(torch.ones(16))
    optimizer = torch.optim.AdamW([*model.parameters(), private], 1e-2)

    def before_update(step):
        average_gradients(model)
        private.grad = me.batch(step)[0] if (step, me.rank) == (5, 1) else torch.zeros(16)

    train(me, model, optimizer, STEPS, before_update)


@program
def a_private_optimizer_clears_its_gradients(me):
    private = torch.nn.Parameter(torch.ones(16))
    optimizer = torch.optim.SGD([private], 0.1)

    def update(step, *_):
        private.grad = me.batch(step)[0] * (step >= 5)
        optimizer.step()
        optimizer.zero_grad()

    synchronous(me, update)


@program
def a_write_in_every_step_first_matters_late(me):
    @torch.no_grad()
    def restart_dead_units(step, model, _):
        dead = torch.arange(16) < int((step, me.rank) == (5, 1))
        model[0].bias.masked_fill_(dead, 0)

    synchronous(me, restart_dead_units)


@program
def an_embedding_renormalises_the_rows_that_it_meets(me):
    model, table = mlp(), torch.nn.Embedding(4, 16, max_norm=5)
    table.weight.data.copy_(torch.tensor([[0.1], [0.1], [0.1], [9]]).expand(4, 16))
    groups = [{"params": model.parameters()}, {"params": table.parameters()}]
    optimizer = torch.optim.Adam(groups)
    for step in STEPS:
        optimizer.zero_grad()
        rows = table(torch.tensor([3 if (step, me.rank) == (5, 1) else 0]))
        model(rows + me.batch(step)).sum().backward()
        average_gradients(model)
        average_gradients(table)
        optimizer.step()


@program
def one_rank_skips_a_step(me):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for step in STEPS:
        optimizer.zero_grad()
        backward(me, model, step)
        if (step, me.rank) != (5, 1):
            optimizer.step()


@program
def uneven_inputs(me):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for _epoch in range(2):
        with Join([model]):
            train(me, model, optimizer, range(5 + me.rank))


@program
def zero(me):
    model = DistributedDataParallel(mlp())
    train(me, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), STEPS)


@program
def overlapped_gathering(me):
    """The last parameter is late once, on one rank, and arrives before the next forward pass."""
    model, late = mlp(), []

    class Gathering(torch.optim.SGD):
        def step(self):
            before = model[2].bias.detach().clone()
            super().step()
            if late == ["next"]:
                late[:] = [model[2].bias.detach().clone()]
                model[2].bias.data.copy_(before)

    optimizer = Gathering(model.parameters(), 0.1)
    for step in STEPS:
        if late:
            model[2].bias.data.copy_(late.pop())
        if (step, me.rank) == (5, 1):
            late.append("next")
        train(me, model, optimizer, [step], lambda _: average_gradients(model))


@program
def a_forked_worker_multiplies(me):
    def fork(step, *_):
        if step == 5:
            if (child := os.fork()) == 0:
                torch.ones(4, 4) @ torch.ones(4, 4)
                os._exit(0)
            os.waitpid(child, 0)

    synchronous(me, fork)


def all_programs(me, budget):
    results = {}
    for name, run in PROGRAMS.items():
        guard = me.protect(budget=budget)
        run(me)
        results[name] = summary(guard)
    return results


@pytest.mark.parametrize(("world", "budget"), [(2, "full"), (3, "full"), (2, "12.5%")])
def test_nothing_is_raised(jobs, tmp_path, world, budget):
    for results in jobs.run(all_programs, world, tmp_path, budget=budget).results:
        assert list(results) == list(PROGRAMS)
        for name, result in results.items():
            assert (name, result["findings"], result["warnings"]) == (name, [], [])
            row = result["coverage"]["replica"]
            if name == "sharded":
                assert list(row["unchecked"]) == ["sharded"]
            elif name != "different_models":
                assert row["checked"] > 0, name


def with_and_without(me):
    me.init()
    states = []
    for options in (None, {}, {"gate": True}, {"budget": "0.4%"}):
        with contextlib.nullcontext() if options is None else me.protect(**options):
            states.append([*synchronous(me).parameters(), torch.get_rng_state()])
    return [same_state(states[0], state) for state in states[1:]]


def test_training_keeps_its_bits(jobs, tmp_path):
    assert jobs.run(with_and_without, 2, tmp_path).results == [[True] * 3] * 2
