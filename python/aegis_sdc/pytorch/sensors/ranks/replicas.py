"""Shows the replica sensor the tensors that optimizers update, while they are at rest."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aegis_sdc._native import ranks as native
from aegis_sdc.pytorch.sensors.ranks import groups
from aegis_sdc.pytorch.sensors.ranks.rendezvous import Rendezvous
from aegis_sdc.pytorch.sensors.recompute.tensors import version_of, view_of
from aegis_sdc.pytorch.session import Session
from aegis_sdc.signals import pass_on_if_from_a_handler

#: The library's first group.
_WORLD = 0


class _Description(NamedTuple):
    name: int
    group: int
    #: Why it has no replica, if that is known.
    reason: str | None


@dataclasses.dataclass
class _Record:
    """Of one optimizer."""

    number: int
    #: Whether its parameters are shown before its update instead of after it.
    early: bool
    parameters: int = 0
    shown_in: int = -1


class Replicas:
    def __init__(self, session: Session, ranks: native.Ranks, rendezvous: Rendezvous) -> None:
        self._guard, self._layers = session.native, session.layers
        self._ranks, self._rendezvous = ranks, rendezvous
        self._drills = ranks.drills_weights
        self._numbers = itertools.count()
        self._records = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Record]()
        self._descriptions: Any = WeakIdKeyDictionary()
        self.looks_early = False

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The backward pass has just used the weights, so nothing is gathering them."""
        if (record := self._records.get(optimizer)) is not None and record.early:
            self._show(optimizer, record)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if (record := self._records.get(optimizer)) is None:
            record = self._records[optimizer] = _Record(next(self._numbers), early=False)
        if self._drills:
            with self._shielded():
                for view in filter(None, map(view_of, _tensors_of(optimizer))):
                    self._ranks.drill(view)
        if not record.early and self._ranks.turn() is not None:
            if _leaves_weights_at_rest(optimizer):
                self._show(optimizer, record)
            else:
                record.early = self.looks_early = True

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        except Exception as error:
            pass_on_if_from_a_handler(error)
            self._ranks.warn("parameters could not be compared between ranks", repr(error))

    def _show(self, optimizer: torch.optim.Optimizer, record: _Record) -> None:
        turn, step = self._ranks.turn(), self._guard.steps
        if turn is None or record.shown_in == step or not self._rendezvous.joined:
            return
        record.shown_in = step
        first, stride = turn
        with self._shielded():
            parameters, passed = [], 0
            for index, options in enumerate(optimizer.param_groups):
                tensors, settings = options["params"], _digest(options)
                group, family = record.number << 16 | index, _family(optimizer, options)
                for place in range((first - passed - record.number) % stride, len(tensors), stride):
                    if tensors[place] not in self._descriptions:
                        self._describe(optimizer)
                    key = (group & 0xFFFFFFFF) << 32 | place
                    parameters.append(self._parameter(tensors[place], key, settings, family))
                passed += len(tensors)
            record.parameters = passed
            total = sum(each.parameters for each in self._records.values())
            self._ranks.show(list(filter(None, parameters)), record.early, total)

    def _parameter(
        self, tensor: torch.Tensor, key: int, settings: int, family: int
    ) -> native.Parameter | None:
        name, group, reason = self._descriptions[tensor]
        weight = None if reason else view_of(tensor)
        gradient = None if reason or tensor.grad is None else view_of(tensor.grad)
        if weight is None or (gradient is None and tensor.grad is not None):
            self._ranks.count_unchecked(reason or "unsupported form")
            return None
        version = version_of(tensor) + version_of(getattr(tensor, "_local_tensor", tensor))
        return native.Parameter(key, name, group, weight, gradient, version, settings, family)

    def _describe(self, optimizer: torch.optim.Optimizer) -> None:
        """Describe its parameters and the model's, and connect to ranks that may have replicas."""
        tensors = {id(tensor): tensor for tensor in _tensors_of(optimizer)}
        names = {place: f"parameter {index}" for index, place in enumerate(tensors)}
        found: dict[int, int] = {}
        reasons: dict[int, str] = {}
        # Of several names for a tensor, the first is written last.
        for path, module in reversed(self._layers.modules()):
            for label, tensor in vars(module).get("_parameters", {}).items():
                if tensor is not None:
                    tensors[id(tensor)], names[id(tensor)] = tensor, f"{path}.{label}"
                    if getattr(module, "max_norm", None) is not None:
                        reasons[id(tensor)] = "written by the program"
            if (members := groups.ddp_ranks(module)) is not None:
                group = self._data_parallel_group(members)
                found |= dict.fromkeys(map(id, module.parameters()), group)

        dense = experts = _WORLD
        if (members := groups.data_parallel_ranks()) is not None:
            dense = self._data_parallel_group(members)
            experts = self._ranks.group(groups.data_parallel_ranks(expert=True) or members)

        @functools.cache
        def in_mesh(mesh: Any, replicated: tuple[bool, ...]) -> tuple[int | None, bool]:
            members = groups.mesh_ranks(mesh, replicated)
            return (
                (None, False) if members is None else (self._ranks.group(members), len(members) < 2)
            )

        for place, tensor in tensors.items():
            outer = found.get(place, dense if getattr(tensor, "allreduce", True) else experts)
            layout = groups.layout_of(tensor)
            inner, sharded = (None, False) if layout is None else in_mesh(*layout)
            self._descriptions[tensor] = _Description(
                self._guard.layer(names[place].encode(errors="replace")),
                outer if inner is None else inner,
                "sharded" if sharded else reasons.get(place),
            )
        self._rendezvous.look_up()

    def _data_parallel_group(self, members: list[int]) -> int:
        group = self._ranks.group(members)
        self._ranks.set_data_parallel(group)
        return group


def _tensors_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for options in optimizer.param_groups for tensor in options["params"]]


def _leaves_weights_at_rest(optimizer: torch.optim.Optimizer) -> bool:
    """Another optimizer, or a hook, may start to gather parameters and not wait for that."""
    own = str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")
    return own and not getattr(optimizer, "_optimizer_step_post_hooks", None)


def _family(optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> int:
    """An update writes a parameter once, and once more for options such as weight decay."""
    in_use = [
        name
        for name, value in options.items()
        if isinstance(value, int | float) and value and not name.endswith("lr")
    ]
    return zlib.crc32(repr((type(optimizer).__name__, in_use)).encode())


def _digest(options: dict[str, Any]) -> int:
    """Of a group's plain numbers. Reading a tensor would wait for its device."""
    numbers = [
        item
        for name, value in options.items()
        if name != "params"
        for item in (value if isinstance(value, tuple) else (value,))
        if isinstance(item, int | float)
    ]
    return zlib.crc32(repr(numbers).encode())
