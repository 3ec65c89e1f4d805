"""What one test could leave behind for the next one in its worker."""

import functools
import os
import signal

import torch
import torch.distributed as dist

from aegis_sdc.pytorch import runtime

_autograd = torch._C._autograd


def _saved_tensor_hooks():
    return _autograd._top_saved_tensors_default_hooks(False)


def _pop_saved_tensor_hooks(until):
    while _saved_tensor_hooks() not in (until, None):
        _autograd._pop_saved_tensors_default_hooks()


def _pop_dispatch_modes(depth):
    while torch._C._len_torch_dispatch_stack() > depth:
        torch._C._pop_torch_dispatch_stack(None)


#: How each part is read, and how it is put back.
_PARTS = {
    "guard": (lambda: runtime.active, lambda _: runtime.active.close()),
    "process group": (dist.is_initialized, lambda _: dist.destroy_process_group()),
    "saved-tensor hooks": (_saved_tensor_hooks, _pop_saved_tensor_hooks),
    "dispatch modes": (torch._C._len_torch_dispatch_stack, _pop_dispatch_modes),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast": (
        functools.partial(torch.is_autocast_enabled, "cpu"),
        functools.partial(torch.set_autocast_enabled, "cpu"),
    ),
    "default type": (torch.get_default_dtype, torch.set_default_dtype),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "cores": (lambda: os.sched_getaffinity(0), functools.partial(os.sched_setaffinity, 0)),
    "folder": (os.getcwd, os.chdir),
} | {
    number.name: (
        functools.partial(signal.getsignal, number),
        functools.partial(signal.signal, number),
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
}


class ProcessState:
    def __init__(self):
        self._parts = {name: read() for name, (read, _) in _PARTS.items()}
        self._environment = os.environ.copy()

    def restore(self):
        """Returns the parts that had changed. Not the environment, which imports write to."""
        changed = [name for name, (read, _) in _PARTS.items() if read() != self._parts[name]]
        for name in changed:
            _PARTS[name][1](self._parts[name])
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        return changed
