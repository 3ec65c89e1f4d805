"""Finds this rank's neighbours through the job's store, which is used for nothing else."""

import itertools
import os
import socket
from typing import Any

import torch.distributed as dist

from aegis_sdc import seats
from aegis_sdc._native import ranks as native
from aegis_sdc.signals import pass_on_if_from_a_handler, suppress_own

_ADDRESS_VARIABLE = "AEGIS_SDC_ADDRESS"
_LOOPBACK = "127.0.0.1"
#: After these steps, neighbours without a link are looked up again.
_SECOND_CHANCES = frozenset((0, 1, 2, 4, 8))

#: Guards that follow each other in one job must not find each other's addresses.
_generations = itertools.count()
#: A forked child shares its parent's connection to the store, and must not write to it.
_inherited = False


def disown_process_group() -> None:
    global _inherited
    _inherited = dist.is_available() and dist.is_initialized()


class Rendezvous:
    def __init__(self, ranks: native.Ranks) -> None:
        self._ranks = ranks
        self._place: tuple[int, int] | None = None
        self._failed = False
        self._prefix = ""
        self._text = ""

    @property
    def joined(self) -> bool:
        return self._place is not None and not self._failed and dist.is_initialized()

    def join(self) -> None:
        """Call whenever a default process group may have been made."""
        if self._failed or _inherited or not (dist.is_available() and dist.is_initialized()):
            return
        try:
            place = rank, world = dist.get_rank(), dist.get_world_size()
            if world == 1 or dist.get_backend() == "fake":
                return
            if self._place is None:
                self._prefix = f"aegis-sdc/{next(_generations)}/"
                self._text = self._ranks.join(rank, world, _own_address(world))
                self._ranks.set_data_parallel(self._ranks.group(range(world)))
                self._place = place
            elif place != self._place:
                raise RuntimeError("the process group was made again with other ranks")
            _store().set(f"{self._prefix}{rank}", self._text)
        except Exception as error:
            pass_on_if_from_a_handler(error)
            self._failed = True
            self._ranks.leave(str(error))
        self.look_up()

    def catch_up(self, step: int) -> None:
        if self._place is None:
            self.join()
        elif step in _SECOND_CHANCES:
            self.look_up()

    def look_up(self) -> None:
        """Never waits for a neighbour: one that comes later finds this rank."""
        if not self.joined:
            return
        try:
            store = _store()
            for peer in self._ranks.strangers():
                if store.check([key := f"{self._prefix}{peer}"]):
                    self._ranks.introduce(peer, store.get(key).decode())
        except Exception as error:
            pass_on_if_from_a_handler(error)
            self._ranks.warn("some ranks could not be looked up", str(error))


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _own_address(world: int) -> str:
    if given := os.environ.get(_ADDRESS_VARIABLE):
        return given
    return _LOOPBACK if seats.ranks_on_this_node() == world else _address_towards_store()


def _address_towards_store() -> str:
    store = _store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
    candidates = []
    with suppress_own(OSError):
        candidates = socket.getaddrinfo(host, getattr(store, "port", 1), type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in candidates:
        with suppress_own(OSError), socket.socket(family, kind) as probe:
            # This picks a route, and sends nothing.
            probe.connect(address)
            return str(probe.getsockname()[0])
    return _LOOPBACK
