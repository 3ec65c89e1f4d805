"""Shows the running passes the operators that can explain a difference, or prove a fault."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from aegis_sdc._native import recompute as native
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.interception import Kernel, intercept, observe
from aegis_sdc.pytorch.patching import wrap_on_import
from aegis_sdc.pytorch.sensors.recompute import influences
from aegis_sdc.pytorch.sensors.recompute.passes import Pass, Shield, running
from aegis_sdc.pytorch.sensors.recompute.tensors import tensors_in, view_of

_C: Any = torch._C

_REPEATABLE = ("mm", "addmm", "bmm", "baddbmm")
_UNORDERED = (
    *("index_add", "index_add_", "index_reduce", "index_reduce_", "index_copy", "index_copy_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
    *("_index_put_impl_", "put_", "bincount", "histc", "cumsum", "cudnn_convolution_transpose"),
    *("topk", "sort", "kthvalue", "median"),
)
#: They leave their padding unwritten.
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm")
#: Every other random operator calls one of these.
_RANDOM = (
    *("bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "random_", "exponential_"),
    *("cauchy_", "log_normal_", "geometric_", "multinomial", "randperm", "poisson", "binomial"),
    *("native_dropout", "rrelu_with_noise", "_standard_gamma", "_sample_dirichlet"),
)

#: Set once torch.compile has taken in a checkpoint, whose passes it then runs unannounced.
_compiled_checkpoints = False
_matmuls_paired = False
_hooking = threading.Lock()


def _views(value: Any) -> list[native.View]:
    """Empty unless every tensor can be read."""
    views = [view_of(tensor) for tensor in tensors_in(value)]
    return [] if None in views else views  # type: ignore[return-value]


def _record(
    recordings: Sequence[native.Recording],
    shield: Shield,
    name: str,
    call: "functools.partial[Any]",
) -> Any:
    repeatable = name.removeprefix("aten::") in _REPEATABLE
    with shield:
        given = (*call.args[1:], *(item for key, item in call.keywords.items() if key != "out"))
        scalars = [item for item in given if isinstance(item, int | float | complex | str)]
        digest = hash(repr((scalars, [key for key in call.keywords if key != "out"])))
        for recording in recordings:
            recording.begin_operator(name, repeatable, digest, _views(given))
    result = call()
    with shield:
        # The innermost comes first, so that the others see the fault of its drill.
        for recording in reversed(recordings):
            recording.end_operator(_views(result))
    return result


def _unsegmented(operand: torch.Tensor) -> Sequence[native.Recording]:
    if (session := runtime.active) is None or (view := view_of(operand)) is None:
        return ()
    backward = _C._current_graph_task_id() != -1
    recording = session.sensors["recompute"].native.unsegmented(backward, view)
    return () if recording is None else (recording,)


def _pairing(name: str, repeatable: bool, original: Kernel) -> Kernel:
    def kernel(keyset: object, *args: Any, **kwargs: Any) -> Any:
        passes = running.passes
        if not (passes or (repeatable and _compiled_checkpoints)) or native.inside_library():
            return original(keyset, *args, **kwargs)
        recordings: Sequence[native.Recording] = ()
        shield = Shield()
        with shield:
            if not passes:
                recordings = _unsegmented(args[0])
            elif not repeatable:
                recordings = [each.recording for each in passes]
            elif passes[-1].recording.wants_operators:
                recordings = (passes[-1].recording,)
        call = functools.partial(original, keyset, *args, **kwargs)
        result = _record(recordings, shield, name, call) if recordings else call()
        _spread(shield, passes)
        return result

    return kernel


def _spread(shield: Shield, passes: Sequence[Pass]) -> None:
    for each in passes:
        each.shield.failed |= shield.failed


def _drawing(name: str, original: Kernel) -> Kernel:
    def kernel(keyset: object, *args: Any, **kwargs: Any) -> Any:
        if not (passes := running.passes):
            return original(keyset, *args, **kwargs)
        shield = Shield()
        with shield:
            given = (*args, *kwargs.values())
            generator = next((item for item in given if isinstance(item, torch.Generator)), None)
            generator = generator or influences.default_generator(next(tensors_in(given)).device)
            before = influences.generator_state(generator)
        result = original(keyset, *args, **kwargs)
        with shield:
            # The state afterwards shows another thread that drew at the same time.
            states = hash((before, influences.generator_state(generator)))
            for each in passes:
                each.recording.influence(native.Influence.RANDOM, name, states)
        _spread(shield, passes)
        return result

    return kernel


def _overloads(name: str) -> list[str]:
    packet = getattr(torch.ops.aten, name, None)
    overloads = () if packet is None else packet.overloads()
    names = (f"aten::{name}.{overload}".removesuffix(".default") for overload in overloads)
    return [full for full in names if _C._dispatch_has_kernel(full)]


def _noting_checkpoints(call: Kernel) -> Kernel:
    def noting(*args: Any, **kwargs: Any) -> Any:
        global _compiled_checkpoints
        _compiled_checkpoints = True
        pair_matmuls()
        return call(*args, **kwargs)

    return noting


def pair_matmuls() -> None:
    """Left until the first pass, so that a program without checkpoints does not pay for it."""
    global _matmuls_paired
    with _hooking:
        if _matmuls_paired:
            return
        _matmuls_paired = True
        for name in _REPEATABLE:
            for operator in (f"aten::{name}", f"aten::{name}.out"):
                intercept(operator, functools.partial(_pairing, f"aten::{name}", True))
        for name in _GROUPED:
            for operator in _overloads(name):
                intercept(operator, functools.partial(_pairing, f"aten::{name}", False))


def install() -> None:
    for name in _UNORDERED:
        for operator in _overloads(name):
            observe(operator, functools.partial(_pairing, f"aten::{name}", False))
    for name in _RANDOM:
        for operator in _overloads(name):
            observe(operator, functools.partial(_drawing, f"aten::{name}"))
    # Dynamo meets every checkpoint. The later stages are skipped if their result is in the cache.
    tracer = "CheckpointHigherOrderVariable._call_function"
    wrap_on_import("torch._dynamo.variables.higher_order_ops", tracer, _noting_checkpoints)
