"""Hooks under dispatch modes, on tensor subclasses, and over kernels written in Python."""

import contextlib
import subprocess

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from aegis_sdc.pytorch.interception import intercept
from support import same_bits, watching


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return super().__torch_dispatch__(func, types, args, kwargs or {})


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def under(*contexts):
    def call(function, x):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return function(x)

    return call


WAYS = {
    "plain": under(),
    "mode": under(Passing),
    "suspended mode": under(Passing, no_dispatch),
    "subclass": lambda function, x: function(x.as_subclass(Subclass)),
}
EACH_WAY = pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)


@EACH_WAY
@pytest.mark.parametrize(
    "function",
    [lambda x: x[0] @ x[1], lambda x: torch.conv1d(x, x), lambda x: x.topk(2).values],
    ids=["own kernel", "shared kernel", "observed"],
)
def test_pytorchs_operators_give_the_same_bits(out, device, call, function):
    x = torch.randn(2, 32, 32, device=device)
    with watching(out) as guard:
        assert same_bits(call(function, x), function(x))
    assert (guard.findings, guard.report()["warnings"]) == ([], {})


@EACH_WAY
def test_a_kernel_in_python_runs_once_under_each_hook(call, request):
    seen = []

    def noting(label):
        return lambda kernel: lambda *args: (seen.append(label), kernel(*args))[1]

    name = f"aegis_test::double_{request.node.callspec.id.replace(' ', '_')}"

    @torch.library.custom_op(name, mutates_args=(), device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        seen.append("kernel")
        return 2 * x

    double.register_fake(torch.empty_like)
    intercept(name, noting("inner"))
    intercept(name, noting("outer"))
    assert call(double, torch.ones(1)).item() == 2
    assert double(torch.ones(1, device="meta")).is_meta
    assert seen == ["outer", "inner", "kernel"]


def test_a_matmul_that_the_program_overrides_is_checked_even_after_the_override_ends(command):
    script = command.script("""
        import torch, aegis_sdc

        library = torch.library.Library("aten", "IMPL")
        library.impl("bmm", torch.library.get_kernel("aten::bmm", "CPU").call_boxed, "CPU",
                     with_keyset=True)
        x = torch.randn(2, 32, 32)
        expected = x @ x
        with aegis_sdc.protect("run", budget="full") as guard:
            assert torch.equal(x @ x, expected)
            library._destroy()
            assert torch.equal(x @ x, expected)
        print(guard.report()["coverage"]["matmul"]["checked"], guard.findings)
    """)
    done = subprocess.run(script, cwd=command.folder, capture_output=True, text=True)
    assert done.stdout == "2 []\n", done.stderr
