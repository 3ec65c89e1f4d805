"""Runs a command so that every Python interpreter under it is protected."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from aegis_sdc import _native, job
from aegis_sdc._native import jobs
from aegis_sdc.report import Report
from aegis_sdc.settings import Settings

_BOOT_FOLDER = Path(__file__).with_name("_boot")
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)
#: A terminal sends these to the command too.
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)

#: Set only for the operator's on-finding command.
_HOOK_VARIABLE = "AEGIS_SDC_FINDING"

_POLL_SECONDS = 0.5
_REFRESH_SECONDS = 15
#: After a wrong result: the time to stop by itself, and then the time to obey SIGTERM.
_GRACE_SECONDS = 3
_TERMINATE_SECONDS = 15


class Job:
    """A running command. The constructor raises ValueError or OSError, naming the cause."""

    def __init__(self, command: Sequence[str], settings: Settings) -> None:
        settings.to_options()
        self.out = os.path.abspath(settings.out)
        self._stops = settings.on_sdc == "stop"
        self.membership = job.join_as_launcher(self.out, command, stops=self._stops)
        settings = dataclasses.replace(settings, out=self.out, attempt=self.membership.attempt)
        paths = filter(None, [str(_BOOT_FOLDER), os.environ.get("PYTHONPATH")])
        environment = (
            os.environ
            | settings.to_environment()
            | self.membership.to_environment()
            | {"PYTHONPATH": os.pathsep.join(paths)}
        )
        if environment.pop(_HOOK_VARIABLE, None) is not None:
            # A hook has resubmitted the job, and this names the old finding's host.
            environment.pop("AEGIS_SDC_HOST", None)
        self._process = subprocess.Popen(command, env=environment, close_fds=False)
        for number in (*_FORWARDED, *_FROM_KEYBOARD):
            signal.signal(number, self._forward)

    def wait(self, refresh: Callable[[], None]) -> int:
        """Return 17 after a wrong result, and otherwise the code that a shell would give.

        `refresh` is called now and then while the command runs, and once it has ended.
        """
        refreshed = time.monotonic()
        while not self._ended_within(_POLL_SECONDS):
            if self._must_stop():
                self._stop()
            elif time.monotonic() - refreshed > _REFRESH_SECONDS:
                refresh()
                refreshed = time.monotonic()
        refresh()
        if self._must_stop():
            return _native.STOP_EXIT_CODE
        code = self._process.returncode
        return code if code >= 0 else 128 - code

    def report(self) -> Report:
        """The job's attempts, once its other launchers' ranks have had a moment to finish."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while True:
            report: Report = json.loads(jobs.read_attempts(self.out, self.membership.attempts()))
            running = any(one["state"] == "running" for one in report["processes"])
            if not running or time.monotonic() > deadline:
                return report
            time.sleep(_POLL_SECONDS)

    def _must_stop(self) -> bool:
        return self._stops and self.membership.found_wrong_result()

    def _ended_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _stop(self) -> None:
        """End the whole tree: other ranks may be waiting for the one that has stopped."""
        me = psutil.Process()
        family = set(me.children(recursive=True))
        self._ended_within(_GRACE_SECONDS)
        hooks: set[psutil.Process] = set()
        deadline = time.monotonic() + _native.HOOK_SECONDS
        for number in (signal.SIGTERM, signal.SIGKILL):
            family |= set(me.children(recursive=True))
            hooks |= set(filter(_is_running_hook, family))
            family -= hooks
            _send(number, family)
            family = set(psutil.wait_procs(family, _TERMINATE_SECONDS)[1])
        # A scheduler kills whatever the job leaves behind.
        while any(map(_is_running_hook, hooks)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        _send(signal.SIGKILL, hooks)

    def _forward(self, number: int, _frame: object) -> None:
        if number not in _FROM_KEYBOARD or not _in_foreground():
            self._process.send_signal(number)


def _send(number: int, processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_running_hook(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and _HOOK_VARIABLE in process.environ()
    return False


def _in_foreground() -> bool:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    return False
