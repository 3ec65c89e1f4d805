"""A process's membership of a job: the attempt that it writes to, and what its children inherit."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import NoReturn

from aegis_sdc import _native, seats
from aegis_sdc._native import jobs
from aegis_sdc.guard import WrongResult
from aegis_sdc.log import tell

ENVIRONMENT_VARIABLE = "AEGIS_SDC_MEMBERSHIP"


@dataclasses.dataclass(frozen=True)
class Membership:
    out: str
    #: Empty for a process that is on its own.
    job: str
    attempt: int
    #: The attempt that `aegis-sdc run` began with, or None where it is not the launcher.
    first: int | None
    #: True for one of the members of an attempt.
    founded: bool
    pid: int = dataclasses.field(default_factory=os.getpid)
    elastic_start: str = dataclasses.field(default_factory=seats.elastic_start)

    def attempts(self) -> list[int]:
        """This one, and those that elastic restarts have added."""
        first = self.attempt if self.first is None else self.first
        return sorted({self.attempt, *jobs.attempts_of_job(self.out, self.job, first)})

    def found_wrong_result(self) -> bool:
        return any(_native.found_wrong_result(self.out, number) for number in self.attempts())

    def to_environment(self) -> dict[str, str]:
        return {ENVIRONMENT_VARIABLE: json.dumps(dataclasses.asdict(self))}

    def leave(self) -> None:
        """Without a launcher, the next guard of this process begins a new attempt."""
        if self.first is None and self.pid == os.getpid():
            os.environ.pop(ENVIRONMENT_VARIABLE, None)


def join_as_launcher(out: str, command: Sequence[str], *, stops: bool) -> Membership:
    seat = seats.of_launcher(command) or seats.Seat(os.urandom(16).hex(), "")
    if stops and _restarts_after_fault(out, seat.job):
        _refuse_restart()
    attempt, founded = jobs.join_attempt(out, seat.job, f"launcher of {seat.name}", seat.round)
    return Membership(out, seat.job, attempt, attempt, founded)


def join(out: str, given: int | None, *, stops: bool, rank: int | None) -> Membership:
    """Raises WrongResult if `torchrun` is restarting a job that must stay stopped.

    `given` is the attempt in the settings, and `rank` that in the default process group.
    """
    inherited = _inherited(out)
    if inherited and seats.elastic_start() in ("", inherited.elastic_start):
        return inherited
    if given is not None and not inherited:
        return Membership(out, "", given, given, False)
    seat = seats.of_rank()
    if seat is None and rank is not None:
        seat = seats.of_sibling(rank)
    if seat is None:
        member = Membership(out, "", _native.claim_attempt(out), None, True)
    else:
        launcher = inherited if inherited and inherited.first is not None else None
        job = launcher.job if launcher else seat.job
        if stops and (
            launcher.found_wrong_result() if launcher else _restarts_after_fault(out, job)
        ):
            _refuse_restart()
        attempt, founded = jobs.join_attempt(out, job, seat.name, seat.round)
        member = Membership(out, job, attempt, launcher.first if launcher else None, founded)
    os.environ.update(member.to_environment())
    return member


def _refuse_restart() -> NoReturn:
    tell("aegis-sdc: this job computed a wrong result, so it is not restarted")
    raise WrongResult


def _inherited(out: str) -> Membership | None:
    try:
        member = Membership(**json.loads(os.environ[ENVIRONMENT_VARIABLE]))
    except (KeyError, ValueError, TypeError):
        return None
    if member.out != out:
        return None
    if member.first is not None:
        return None if "AEGIS_SDC_FINDING" in os.environ else member
    import psutil

    # A job that was submitted from a protected one has its variables too.
    with contextlib.suppress(psutil.Error):
        if member.pid in (os.getpid(), *(parent.pid for parent in psutil.Process().parents())):
            return member
    return None


def _restarts_after_fault(out: str, job: str) -> bool:
    """An earlier start may have had the same name, so only this agent's lifetime counts."""
    if not seats.is_elastic_restart():
        return False
    import psutil

    with contextlib.suppress(psutil.Error, OSError, StopIteration):
        ancestors = psutil.Process().parents()
        agent = next(one for one in ancestors if "TORCHELASTIC_RUN_ID" not in one.environ())
        return any(
            os.path.getmtime(f"{out}/attempt-{number}/WRONG_RESULT") > agent.create_time()
            for number in jobs.attempts_of_job(out, job, 0)
            if _native.found_wrong_result(out, number)
        )
    return False
