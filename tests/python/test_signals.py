"""An exception from one of the program's signal handlers is never taken for a failure of ours."""

import gc
import signal
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from aegis_sdc.pytorch import compiled, savers, session
from aegis_sdc.pytorch.sensors.ranks import rendezvous
from support import same_bits, watching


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


class SignalAtCall:
    """Sends a signal as the package enters its n-th function, where Python would handle one."""

    def __init__(self, n):
        self.left = n

    def __call__(self, frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("aegis_sdc.")
        # No context manager in Python survives a signal at the start of its exit, nor PyTorch's.
        if event == "call" and ours and frame.f_code.co_name != "__exit__":
            self.left -= 1
            if self.left == 0:
                signal.raise_signal(signal.SIGUSR1)


@pytest.mark.usefixtures("time_out")
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_exception_from_a_signal_handler_reaches_the_program(out, reentrant):
    a = torch.ones(8, 8, requires_grad=True)

    def gradient():
        a.grad = None
        checkpoint(lambda x: (x @ x).sin(), a, use_reentrant=reentrant).sum().backward()
        return a.grad

    expected = gradient()
    # Python ignores an exception in the callbacks that forget earlier tests' modules.
    gc.collect()
    with watching(out) as guard:
        gradient()
        for n in range(1, 2000):
            sys.setprofile(moment := SignalAtCall(n))
            try:
                gradient()
            except TimeoutError:
                pass
            else:
                assert moment.left > 0
                break
            finally:
                sys.setprofile(None)
            assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
            assert same_bits(gradient(), expected)
    assert 10 < n < 1999
    assert guard.findings == []
