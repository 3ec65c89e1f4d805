"""What every kind of checkpoint does at the start and at the end of a pass."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch

from aegis_sdc._native import hook_time
from aegis_sdc._native import recompute as native
from aegis_sdc.log import tell
from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.sensors.recompute import influences
from aegis_sdc.pytorch.sensors.recompute.naming import Names
from aegis_sdc.pytorch.sensors.recompute.tensors import tensors_in, version_of, view_of
from aegis_sdc.pytorch.session import Session
from aegis_sdc.signals import is_for_the_program

_C: Any = torch._C


class _Running(threading.local):
    #: Weak, since a signal handler's exception can keep a pass from reaching its end.
    entered: Sequence[weakref.ref[Pass]] = ()

    @property
    def passes(self) -> list[Pass]:
        """Those that this thread is inside of, outermost first."""
        return [each for reference in self.entered if (each := reference()) is not None]


running = _Running()


class Shield:
    """Turns a failure of ours into one warning. The pass that it guards is then never compared.

    The time inside it counts against the budget.
    """

    _warned = False

    def __init__(self) -> None:
        self.failed = False
        self._in_hook: list[bool] = []

    def __enter__(self) -> None:
        self._in_hook.append(hook_time.hand_over(True))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        hook_time.hand_over(self._in_hook.pop())
        if not isinstance(error, Exception):
            return False
        self.failed = True
        if is_for_the_program(error):
            return False
        if not Shield._warned:
            Shield._warned = True
            message = f"aegis-sdc: warning: a recomputation could not be checked: {error!r}"
            tell(message)
        return True


class Sensor:
    def __init__(self, session: Session, pair_matmuls: Callable[[], None]) -> None:
        self.native = native.Sensor(session.native)
        self.pair_matmuls = pair_matmuls
        self.names = Names()


class Segment:
    """A sampled call of a function, which its checkpoint keeps until the last recomputation."""

    def __init__(
        self,
        session: Session,
        first: native.Recording,
        function: Any,
        device: torch.device,
        restores_random_state: bool,
    ) -> None:
        self.session = session
        self.first = first
        self.function = function
        self.device = device
        self.restores_random_state = restores_random_state
        self.weights: list[torch.Tensor] | None = None
        #: Which tensor arguments are compared. The second pass sees parameters as plain tensors.
        self.compared: list[bool] | None = None

    def again(self) -> Pass | None:
        recording = self.first.repeat() if runtime.active is self.session else None
        return None if recording is None else Pass(self, recording)


def first_pass(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    restores_random_state: bool,
    name: str | None = None,
) -> Pass | None:
    """None if this call goes unchecked."""
    with Shield():
        if _tracing() or (session := runtime.current()) is None:
            return None
        sensor: Sensor = session.sensors["recompute"]
        views = ((tensor, view_of(tensor)) for tensor in tensors_in((args, kwargs)))
        readable = [(tensor.device, view) for tensor, view in views if view is not None]
        if not readable:
            sensor.native.count_unchecked("no tensor among the inputs can be read")
            return None
        device, view = next((entry for entry in readable if entry[0].type != "cpu"), readable[0])
        name = name or sensor.names.of(function, args)
        layer = session.native.layer(name.encode(errors="replace"))
        if (recording := sensor.native.begin(layer, view, _inside_checkpoint())) is not None:
            segment = Segment(session, recording, function, device, restores_random_state)
            return Pass(segment, recording)
    return None


def _tracing() -> bool:
    keys = _C._TorchDispatchModeKey
    return torch.compiler.is_compiling() or any(
        _C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )


def _inside_checkpoint() -> bool:
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[1], "__module__", "") == "torch.utils.checkpoint"


class Pass:
    def __init__(self, segment: Segment, recording: native.Recording) -> None:
        self.segment = segment
        self.recording = recording
        self.shield = Shield()
        self._generators: list[tuple[str, Any, int | None]] = []

    def _record_inputs(self, tensors: list[torch.Tensor]) -> None:
        segment = self.segment
        if segment.compared is None:
            # Sharding frameworks free and refill weights between the passes, and a copy to another
            # device may still be under way.
            segment.compared = [
                not isinstance(tensor, torch.nn.Parameter) and tensor.device == segment.device
                for tensor in tensors
            ]
        strides = []
        for tensor, compared in zip(tensors, segment.compared, strict=False):
            if compared and (view := view_of(tensor)) is not None:
                self.recording.input(view, version_of(tensor))
                strides += [s for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
        # Offloading may return them in another layout, which changes the order of additions.
        self.recording.influence(
            native.Influence.SETTING, "the inputs' strides", hash(tuple(strides))
        )

    def start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        segment, recording = self.segment, self.recording
        with self.shield:
            self._record_inputs(
                [v for v in (*args, *kwargs.values()) if isinstance(v, torch.Tensor)]
            )
            scan = influences.StateScan(recording, segment.function, args)
            if segment.weights is None:
                segment.weights = scan.weights
            writes = sum(map(version_of, segment.weights))
            recording.influence(native.Influence.STATE, "a weight", writes)
            shared = influences.shared_generators(segment.device, segment.restores_random_state)
            self._generators = [
                (name, generator, influences.generator_state(generator))
                for name, generator in shared.items()
            ]
        segment.session.sensors["recompute"].pair_matmuls()
        running.entered = [weakref.ref(each) for each in (*running.passes, self)]

    def activation(self, number: int, name: str, tensor: torch.Tensor) -> bool:
        if (view := view_of(tensor)) is not None:
            self.recording.activation(number, name, view)
        return view is not None

    def note_compiled_code(self) -> None:
        self.recording.influence(native.Influence.OPAQUE, "compiled code", 0)

    def end(self, complete: bool) -> None:
        running.entered = [weakref.ref(each) for each in running.passes if each is not self]
        if not complete:
            return
        with self.shield:
            for name, generator, before in self._generators:
                if before is not None and influences.generator_state(generator) != before:
                    self.recording.influence(native.Influence.SHARED, name, before)
            influences.note_settings(self.recording)
            if not self.shield.failed:
                self.recording.finish()
