"""The Python interface: `protect()` and the guard that it returns."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from aegis_sdc import _native
from aegis_sdc.log import tell
from aegis_sdc.settings import Settings

if TYPE_CHECKING:
    from aegis_sdc.pytorch.session import Session


class WrongResult(SystemExit):
    """Ends the job with exit code 17. `except Exception` does not catch it."""

    def __init__(self) -> None:
        super().__init__(_native.STOP_EXIT_CODE)


class Guard:
    """Protects this process until it is closed, its `with` block ends, or the process exits."""

    def __init__(self, session: Session, *, borrowed: bool) -> None:
        self._own_session = session
        self._process = os.getpid()
        self._borrowed = borrowed

    @property
    def _session(self) -> Session:
        """A forked child has a session of its own, and must leave its parent's alone."""
        if self._process != os.getpid():
            from aegis_sdc.pytorch import runtime

            if (session := runtime.current()) is None:
                raise RuntimeError("this guard was closed before the process was forked")
            self._own_session, self._process = session, os.getpid()
        return self._own_session

    def step(self) -> None:
        """Mark the end of a step where no `torch.optim` optimizer does."""
        self._session.steps.mark_by_hand()

    def bubble(self) -> None:
        """Say that the device is about to be idle, so that pending replays run now, for free."""
        self._session.native.bubble()

    def verify(self) -> list[dict[str, Any]]:
        """Settle every pending check and return the findings. Call it before a checkpoint."""
        self._session.native.verify()
        self._session.stop_if_wrong()
        return self.findings

    @contextlib.contextmanager
    def checkpoint(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Verify, and record what the `with` block saves at `path`, for the report to name.

        The usual savers need no such call (docs/frameworks.md).
        """
        from aegis_sdc.pytorch.checkpoints import name_of

        checkpoints = self._session.checkpoints
        checkpoints.settle()
        checkpoints.stop_if_wrong()
        with checkpoints.saving(name_of(path)):
            yield

    def close(self) -> None:
        """Verify and stop checking. Under `aegis-sdc run`, checking goes on."""
        self._finish()
        self._session.stop_if_wrong()

    def report(self) -> dict[str, Any]:
        """This process's share of `aegis-sdc report --json`."""
        report: dict[str, Any] = json.loads(self._session.native.report())
        return report

    @property
    def findings(self) -> list[dict[str, Any]]:
        return list(self.report()["findings"])

    def _finish(self) -> None:
        if self._borrowed:
            self._session.native.verify()
        else:
            self._session.close()

    def __enter__(self) -> Guard:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._session.stop_if_wrong()


def protect(
    out: str | os.PathLike[str] = Settings.out,
    *,
    budget: str = Settings.budget,
    on_sdc: str = Settings.on_sdc,
    inject: str | None = None,
    on_finding: str | None = None,
    gate: bool = Settings.gate,
    attention: str = Settings.attention,
) -> Guard:
    """Start checking this process's PyTorch work. The options are those of `aegis-sdc run`.

    Raises ValueError for a wrong option and OSError for an unwritable directory. Under
    `aegis-sdc run`, this returns the guard that is already in force, with the launcher's options.
    """
    settings = Settings(
        os.fspath(out),
        str(budget),
        str(on_sdc),
        inject or "",
        on_finding or "",
        bool(gate),
        str(attention),
    )
    settings.to_options()

    # PyTorch comes first, because under `aegis-sdc run` its import starts the adapters.
    import torch  # noqa: F401

    from aegis_sdc.pytorch import runtime, session

    if runtime.launched and (current := runtime.current()) is not None:
        if settings != Settings():
            tell("aegis-sdc: the options of `run` replace those of protect()")
        return Guard(current, borrowed=True)
    return Guard(session.start(settings), borrowed=False)
