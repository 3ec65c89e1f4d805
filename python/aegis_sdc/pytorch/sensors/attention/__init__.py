"""Maps the attention of PyTorch, flash-attn and Transformer Engine to the attention sensor."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from aegis_sdc._native import attention as native
from aegis_sdc.pytorch import compiled, runtime
from aegis_sdc.pytorch.interception import Kernel, hidden_from_compiler, intercept
from aegis_sdc.pytorch.patching import wrap_on_import
from aegis_sdc.pytorch.sensors.attention import calls, operators, transformer_engine
from aegis_sdc.pytorch.sensors.attention.operators import Family, Values, operator
from aegis_sdc.pytorch.session import Session
from aegis_sdc.signals import pass_on_if_from_a_handler

#: What the adapter raises for arguments that it does not expect.
_MISFITS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError)

_hooked: set[Family] = set()


class _Forward(NamedTuple):
    layer: int
    rest: tuple[Any, ...] = ()
    lse: tuple[Any, ...] = ()


class Sensor:
    def __init__(self, session: Session) -> None:
        self.hook = native.Hook(session.native, calls.replay)
        #: By the storage of an output, so that an entry lives only as long as that does.
        self._forwards: weakref.WeakKeyDictionary[Any, _Forward] = weakref.WeakKeyDictionary()

    def after_forward(self, family: Family, values: Values, result: Any, layer: int) -> None:
        values["out"], values["lse"] = result[:2]
        forward = _Forward(layer, calls.fingerprint(values), calls.identity(values["lse"]))
        self._forwards[values["out"].untyped_storage()] = forward
        self.hook.after_forward(family.backward, calls.to_library(family, values["out"]))

    def after_backward(self, family: Family, values: Values, result: Any, layer: int) -> None:
        if (tensors := calls.tensors_of(family, values, result)) is None:
            return self.hook.count_unchecked("unsupported form")
        out, lse = values["out"], values["lse"]
        forward = self._forwards.get(out.untyped_storage(), _Forward(layer))
        # Inductor copies the log-sum-exp into another layout.
        own_lse = forward.lse == calls.identity(lse) or compiled.running.graph is not None
        unchanged = out._version == lse._version == 0
        own_forward = own_lse and unchanged and forward.rest == calls.fingerprint(values)
        rule = calls.rule_of(family, values, tensors)
        return self.hook.after_backward(family.backward, tensors, rule, own_forward, forward.layer)


def _watching(family: Family, name: str, after: Callable[..., None], original: Kernel) -> Kernel:
    backward = name == family.backward

    def kernel(keyset: object, *args: Any, **kwargs: Any) -> Any:
        if native.inside() or (session := runtime.current()) is None:
            return original(keyset, *args, **kwargs)
        sensor = session.sensors["attention"]
        if args and isinstance(args[0], torch.Tensor) and sensor.hook.rests(args[0], backward):
            return native.run_inside(original, keyset, args, kwargs)
        layer, _ = session.locate()
        result = native.run_inside(original, keyset, args, kwargs)
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                call = operator(name).read(args, kwargs, result)
                if not isinstance(call, str):
                    after(sensor, family, *call, layer)
                elif backward:
                    sensor.hook.count_unchecked(f"{call} is not supported")
        except _MISFITS as error:
            pass_on_if_from_a_handler(error)
            if backward:
                sensor.hook.count_unchecked("unsupported form")
        return result

    return kernel


def _counting(name: str, original: Kernel) -> Kernel:
    def kernel(keyset: object, *args: Any, **kwargs: Any) -> Any:
        if not native.inside() and (session := runtime.current()) is not None:
            session.sensors["attention"].hook.count_unchecked(f"{name} is not supported")
        return original(keyset, *args, **kwargs)

    return kernel


def _passes(family: Family) -> tuple[tuple[str, Callable[..., None]], ...]:
    return (family.forward, Sensor.after_forward), (family.backward, Sensor.after_backward)


def _watching_function(name: str, after: Callable[..., None], original: Kernel) -> Kernel:
    """For a function of Transformer Engine's, which takes no key set."""
    operators.adapters[name] = transformer_engine.Function(original)

    def without_keyset(_: object, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    kernel = _watching(operators.TRANSFORMER_ENGINE, name, after, without_keyset)

    @hidden_from_compiler
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return kernel((), *args, **kwargs)

    return function


def _hook(families: tuple[Family, ...]) -> None:
    for family in set(families) - _hooked:
        _hooked.add(family)
        for name, after in _passes(family):
            intercept(name, functools.partial(_watching, family, name, after))


def _hook_imported_packages(*_: object) -> None:
    """Models import flash-attn as late as their first forward pass, so every step looks again."""
    for module, families in operators.PACKAGES.items():
        if module in sys.modules:
            _hook(families)


def attach(session: Session) -> Sensor:
    _hook_imported_packages()
    return Sensor(session)


def install() -> None:
    _hook(operators.PYTORCH)
    for name in operators.ONLY_COUNTED:
        intercept(name, functools.partial(_counting, name))
    for name, after in _passes(operators.TRANSFORMER_ENGINE):
        wrap = functools.partial(_watching_function, name, after)
        wrap_on_import(transformer_engine.MODULE, name.partition("::")[2], wrap)
    register_optimizer_step_post_hook(_disable_dynamo(_hook_imported_packages))
