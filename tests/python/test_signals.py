"""An exception from one of the program's signal handlers is never taken for a failure of ours."""

import signal
import types

import pytest
import torch
import torch.distributed as dist

from aegis_sdc.pytorch import compiled, savers, session
from aegis_sdc.pytorch.sensors.ranks import rendezvous
from support import watching


@pytest.fixture
def time_out():
    """Returns a function in which a signal arrives."""

    def handler(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, handler)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def fail(*_):
    raise TimeoutError


def test_a_timeout_in_a_callback_of_the_library_leaves_no_warning(out, monkeypatch, time_out):
    monkeypatch.setattr(session, "read_mode", time_out)
    with watching(out) as guard, pytest.raises(TimeoutError):
        torch.ones(8, 8) @ torch.ones(8, 8)
    assert guard.report()["warnings"] == {}


def test_a_callback_that_fails_in_another_package_is_only_a_warning(out, monkeypatch):
    monkeypatch.setattr(session, "read_mode", fail)
    with watching(out) as guard:
        assert (torch.ones(8, 8) @ torch.ones(8, 8)).eq(8).all()
    assert list(guard.report()["warnings"]) == ["a matmul could not be checked: TimeoutError()"]


def name_a_graph(monkeypatch, trouble, _folder):
    monkeypatch.setattr(compiled, "_lines_by_module", trouble)
    compiled._naming(lambda *_: None)(types.SimpleNamespace(), None, None)


def name_a_cached_graph(monkeypatch, trouble, _folder):
    monkeypatch.setattr(compiled, "_lines_by_source", trouble)
    monkeypatch.setattr(compiled.running, "graph", types.SimpleNamespace())
    compiled.refine(None, (0, 0))


def describe_a_save(monkeypatch, trouble, folder):
    monkeypatch.setattr(savers, "_model_tensors", trouble)
    with watching(folder / "run") as guard:
        guard.step()
        torch.save({}, folder / "saved")


def meet_other_ranks(monkeypatch, trouble, folder):
    with watching(folder / "run"):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_rank", trouble)
        session.runtime.active.sensors["ranks"].rendezvous.join()


def look_up_other_ranks(monkeypatch, trouble, folder):
    with watching(folder / "run"):
        monkeypatch.setattr(rendezvous.Rendezvous, "joined", True)
        monkeypatch.setattr(rendezvous, "_store", trouble)
        session.runtime.active.sensors["ranks"].rendezvous.look_up()


@pytest.mark.parametrize(
    "work",
    [name_a_graph, name_a_cached_graph, describe_a_save, meet_other_ranks, look_up_other_ranks],
)
def test_only_our_own_failures_are_suppressed(monkeypatch, tmp_path, time_out, work):
    with monkeypatch.context() as patch:
        work(patch, fail, tmp_path)
    with pytest.raises(TimeoutError):
        work(monkeypatch, time_out, tmp_path)
