"""Steps, stopping and options of `protect()`."""

import dataclasses
import shutil

import pytest
import torch

import aegis_sdc
from support import llama, same_bits, train, verdicts, watching


def optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)


class Wrapper(torch.optim.SGD):
    def __init__(self):
        self.inner = optimizer()
        super().__init__(self.inner.param_groups, 0.1)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    ("order", "steps"),
    [
        ("aaaa", 4),
        ("abababab", 4),
        ("abcabcabc", 3),
        ("wwww", 4),
        ("hhh", 3),
        ("ahahah", 3),
        ("aab" * 4, 8),
        ("abab" + "a" * 12, 14),
    ],
)
def test_a_step_is_one_round_of_optimizer_steps(out, order, steps):
    with watching(out) as guard:
        players = {"a": optimizer(), "b": optimizer(), "c": optimizer(), "w": Wrapper(), "h": guard}
        for name in order:
            players[name].step()
    assert guard.report()["steps"] == steps


def test_a_new_optimizer_carries_the_count_on(out):
    with watching(out) as guard:
        for _ in range(2):
            current = optimizer()
            for _ in range(3):
                current.step()
            del current
    assert guard.report()["steps"] == 6


def test_a_wrong_result_stops_training(device, out):
    with (
        pytest.raises(aegis_sdc.WrongResult) as stop,
        aegis_sdc.protect(out, budget="full", inject="site=matmul,step=2,value=nan"),
    ):
        train(llama(device), 200)
    report = aegis_sdc.read_report(out)
    assert stop.value.code == 17
    assert report["last_clean_step"] == 1
    assert report["steps"] < 200


def test_a_loop_without_steps_is_stopped_too(device, out):
    a = torch.randn(256, 256, device=device)
    calls = iter(range(3_000_000))
    guard = aegis_sdc.protect(out, budget="full", inject="site=matmul,step=0,value=nan")
    with pytest.raises(aegis_sdc.WrongResult), guard:
        [(a @ a).shape for _ in calls]
    assert next(calls, None) is not None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": "0.4"}, "with its sign"),
        ({"budget": "0%"}, "above 0"),
        ({"budget": "nan%"}, "budget"),
        ({"on_sdc": "ignore"}, "'stop' or 'report'"),
        ({"inject": "site=moon,step=1"}, "unknown site 'moon'"),
    ],
)
def test_wrong_options_fail_at_start(out, options, cause):
    with pytest.raises(ValueError, match=cause):
        aegis_sdc.protect(out, **options)
    assert not out.exists()


def test_one_guard_at_a_time(out):
    with watching(out), pytest.raises(RuntimeError, match="already protected"):
        watching(out)


def test_losing_the_directory_loses_neither_the_job_nor_the_finding(out):
    a = torch.randn(64, 64)
    with watching(out, inject="site=matmul,step=0,value=nan") as guard:
        shutil.rmtree(out)
        out.write_text("in the way")
        a @ a
    assert verdicts(guard) == [("corruption", 0)]
    assert [warning.split(":")[0] for warning in guard.report()["warnings"]] == [
        "the run directory is incomplete"
    ]


def test_compiled_code_keeps_its_bits_and_its_graph(device, out):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    layer = torch.nn.Linear(64, 64, device=device, dtype=torch.bfloat16)
    x = torch.randn(64, 64, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(lambda x: layer(x).relu(), backend=backend, fullgraph=True)
    expected = compiled(x)
    with watching(out) as guard:
        assert same_bits(compiled(x), expected)
    assert (len(graphs), guard.report()["coverage"]["matmul"]["checked"]) == (1, 1)


def test_work_for_an_optimizer_that_sits_rounds_out_never_gets_too_late_a_step(out):
    a = torch.ones(32, 32)
    with watching(out, inject="site=matmul,rate=1,value=nan") as guard:
        critic, actor = optimizer(), optimizer()
        for iteration in range(6):
            critic.step()
            if iteration == 4:
                a @ a
            if iteration % 2 == 0:
                actor.step()
    assert verdicts(guard) == [("corruption", 4)]


def test_modules_that_resist_naming_still_run(out):
    @dataclasses.dataclass
    class Unhashable(torch.nn.Module):
        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return x @ x.T

    x = torch.randn(8, 32)
    with watching(out) as guard:
        Unhashable()(x)
        torch.func.grad(lambda v: torch.nn.Linear(32, 32)(v).sum())(x)
    assert guard.report()["coverage"]["matmul"]["checked"] == 3
