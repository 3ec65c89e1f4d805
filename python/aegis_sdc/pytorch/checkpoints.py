"""Settles the pending checks before a checkpoint is saved, and records the save."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from aegis_sdc._native import jobs
from aegis_sdc.guard import WrongResult
from aegis_sdc.log import tell
from aegis_sdc.signals import pass_on_if_from_a_handler

if TYPE_CHECKING:
    from aegis_sdc.pytorch.session import Session


class Checkpoints:
    def __init__(self, session: Session, rank: int) -> None:
        self._session = session
        self._log = jobs.CheckpointLog(session.job.out, session.job.attempt, rank)
        self._warned = False
        #: The saves that are under way. One saver often calls another.
        self._open: set[str] = set()
        #: The thread that ended the last step.
        self.trainer: int | None = None

    def is_new(self, path: str) -> bool:
        """Whether a save to this path follows a step, and is not part of another save."""
        inside = (path == other or path.startswith(other + os.sep) for other in list(self._open))
        return self.trainer is not None and not any(inside)

    def may_settle(self, *, waits_anyway: bool) -> bool:
        """Settling waits for the device, so the save must do so too, or the device be idle."""
        if threading.get_ident() != self.trainer:
            return False
        if not torch.cuda.is_initialized():
            return True
        if torch.cuda.is_current_stream_capturing():
            return False
        return waits_anyway or bool(torch.cuda.current_stream().query())

    def settle(self) -> None:
        self._session.native.verify()

    def settle_every_rank(self) -> None:
        """For a save that all ranks come to."""
        self._session.sensors["ranks"].native.meet_before_save()

    def stop_if_wrong(self) -> None:
        """Another rank's wrong result has reached these weights too."""
        session = self._session
        session.stop_if_wrong()
        if session.settings.on_sdc == "stop" and session.job.found_wrong_result():
            raise WrongResult

    def begin(self, path: str, *, record: bool = True) -> None:
        self._open.add(path)
        if record:
            # An optimizer that has stepped has changed the weights, though its round is not over.
            steps = self._session.native.steps + self._session.steps.round_is_open
            with self._failure_as_warning():
                self._log.begin(path, steps)

    def release(self, path: str) -> None:
        self._open.discard(path)

    def complete(self, path: str) -> None:
        with self._failure_as_warning():
            self._log.complete(path)

    @contextlib.contextmanager
    def saving(self, path: str) -> Iterator[None]:
        self.begin(path)
        try:
            yield
        finally:
            self.release(path)
        self.complete(path)

    @contextlib.contextmanager
    def _failure_as_warning(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError) as error:
            pass_on_if_from_a_handler(error)
            if not self._warned:
                tell(f"aegis-sdc: warning: a checkpoint is not recorded: {error}")
            self._warned = True


def name_of(path: str | bytes | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    return text if "://" in text else os.path.abspath(text)
