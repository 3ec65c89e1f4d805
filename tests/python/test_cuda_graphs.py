"""Checks in CUDA graphs. Without a GPU only the counting of steps runs."""

import copy
import gc

import pytest
import torch
from torch.nn import functional

from aegis_sdc.guard import WrongResult
from aegis_sdc.pytorch import graphs
from aegis_sdc.report import summarise
from product_support import captured
from support import same_bits, verdicts, watching


def coverage(guard, sensor="matmul"):
    guard.verify()
    return guard.report()["coverage"][sensor]


def operand(device, side=2048):
    return torch.randn(side, side, device=device, dtype=torch.bfloat16)


def test_every_replay_is_checked_and_keeps_its_bits(gpu, out):
    a = operand(gpu)
    with watching(out) as guard:
        graph, result = captured(lambda: a @ a, guard)
        before = coverage(guard)
        for _ in range(5):
            a.normal_()
            graph.replay()
        after = coverage(guard)
    assert (after["seen"] - before["seen"], after["checked"] - before["checked"]) == (5, 5)
    assert same_bits(result, a @ a)
    assert verdicts(guard) == []


def test_sampling_varies_between_replays(gpu, out):
    a = operand(gpu, 8192)
    with watching(out, budget="0.5%") as guard:
        graph, _ = captured(lambda: a @ a, guard)
        before = coverage(guard)
        for _ in range(2000):
            graph.replay()
            guard.step()
        after = coverage(guard)
    assert after["seen"] - before["seen"] == 2000
    assert 0 < after["checked"] - before["checked"] < 2000


@pytest.mark.parametrize("fault", ["site=matmul,value=add:100", "site=store,value=nan"])
def test_a_drill_fires_on_the_replay_of_its_step(gpu, out, fault):
    a = operand(gpu)
    with watching(out, inject=f"{fault},step=7") as guard:
        graph, _ = captured(lambda: a @ a, guard)
        for _ in range(8):
            graph.replay()
            guard.step()
    assert verdicts(guard) == [("corruption", 7)]


def test_attention_is_checked_on_replay(gpu, out):
    q, k, v = (
        torch.randn(1, 4, 256, 64, device=gpu, dtype=torch.bfloat16, requires_grad=True)
        for _ in range(3)
    )

    def work():
        result = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(result.square().sum(), (q, k, v))

    with watching(out, inject="site=attention:dV,value=add:1000,step=5") as guard:
        graph, _ = captured(work, guard)
        for _ in range(4):
            graph.replay()
            guard.step()
        assert coverage(guard, "attention")["checked"] == 7
    assert verdicts(guard) == [("corruption", 5)]


def test_a_graph_outlives_its_guard(gpu, out):
    a = operand(gpu)
    with watching(out, inject="site=store,value=nan,always,step=4") as guard:
        graph, result = captured(lambda: a @ a, guard)
        guard.step()
    del guard
    a.normal_()
    graph.replay()
    assert same_bits(result, a @ a)


def test_a_guard_may_start_and_an_old_one_be_freed_under_capture(gpu, out):
    a, graph = operand(gpu), torch.cuda.CUDAGraph()
    with watching(out / "old") as old:
        expected = a @ a
    with watching(out) as guard:
        with torch.cuda.graph(graph):
            del old
            gc.collect()
            result = a @ a
        graph.replay()
    assert same_bits(result, expected)
    assert (guard.report()["coverage"]["matmul"]["checked"], verdicts(guard)) == (1, [])


def test_a_captured_optimizer_ends_a_step_on_every_replay(gpu, out):
    model = torch.nn.Linear(512, 512, device=gpu)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x = torch.randn(512, 512, device=gpu)

    def work():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with watching(out, inject="site=matmul,value=add:100,step=6") as guard:
        graph, _ = captured(work)
        for _ in range(5):
            graph.replay()
    assert (guard.report()["steps"], verdicts(guard)) == (8, [("corruption", 6)])


def test_reduce_overhead_trains_with_the_same_bits(gpu, out):
    layers = (torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024))
    initial = torch.nn.Sequential(*layers).to(gpu, torch.bfloat16)
    x = operand(gpu, 1024)

    def train():
        torch.compiler.reset()
        model = copy.deepcopy(initial)
        compiled = torch.compile(model, mode="reduce-overhead")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(10):
            optimizer.zero_grad()
            compiled(x).square().mean().backward()
            optimizer.step()
        return model[0].weight

    expected = train()
    with watching(out) as guard:
        assert same_bits(train(), expected)
        # Two forward products, two weight gradients and one input gradient in each step.
        assert coverage(guard)["checked"] >= 50
    assert verdicts(guard) == []
    with watching(out / "drill", inject="site=matmul:wgrad,step=6,value=add:100") as guard:
        train()
    assert verdicts(guard) == [("corruption", 6)]


def test_graphed_callables_keep_their_bits_and_show_a_fault(gpu, out):
    layers = (torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024))
    initial = torch.nn.Sequential(*layers).to(gpu, torch.bfloat16)
    x = operand(gpu, 1024)

    def train():
        model = torch.cuda.make_graphed_callables(copy.deepcopy(initial), (x,))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(6):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model[0].weight

    expected = train()
    with watching(out / "quiet") as guard:
        assert same_bits(train(), expected)
        # Three steps of warming up, and six replays.
        assert coverage(guard)["checked"] == 5 * (3 + 6)
    assert verdicts(guard) == []
    with watching(out, inject="site=matmul:wgrad,step=4,value=add:100") as guard:
        train()
    assert verdicts(guard) == [("corruption", 4)]


class EmptyGraph:
    capture_begin = graphs.beginning(lambda _graph: None)
    replay = graphs.replaying(lambda _graph: None)


@pytest.fixture
def empty_graph(monkeypatch):
    monkeypatch.setattr(graphs._capture, "optimizers", None)
    return EmptyGraph()


def test_a_step_under_capture_counts_on_replay_instead(out, monkeypatch, empty_graph):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with watching(out) as guard:
        empty_graph.capture_begin()
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            optimizer.step()
        assert guard.report()["steps"] == 0
        for _ in range(3):
            empty_graph.replay()
            guard.step()
        assert guard.report()["steps"] == 3


def test_a_graph_that_holds_no_checks_of_this_guard_is_reported(out, empty_graph):
    older = EmptyGraph()
    with watching(out / "older"):
        older.capture_begin()
    with watching(out) as guard:
        newer = EmptyGraph()
        newer.capture_begin()
        for graph in (empty_graph, older, newer):
            graph.replay()
    report = guard.report()
    assert report["coverage"]["matmul"]["unchecked"] == {"CUDA graph captured before the guard": 2}
    assert "NOTHING WAS CHECKED" in summarise(report, findings_shown=0)


def test_a_program_that_only_replays_is_stopped(out, monkeypatch, empty_graph):
    monkeypatch.setattr(graphs, "_PATIENCE", 0)
    guard = watching(out, on_sdc="stop", inject="site=matmul,step=0,value=nan")
    torch.ones(32, 32) @ torch.ones(32, 32)
    with pytest.raises(WrongResult):
        guard.verify()
    with pytest.raises(WrongResult):  # noqa: PT012
        empty_graph.replay()
        empty_graph.replay()
    with pytest.raises(WrongResult):
        guard.close()
