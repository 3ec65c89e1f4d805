"""Tells the program's exceptions from ours, wherever we catch our own, also in the binding."""

import contextlib
import itertools
from collections.abc import Iterator


def is_for_the_program(error: BaseException) -> bool:
    """Whether it ends programs, or came from a signal handler that raised while our code ran.

    A handler is known by its argument: Python gives it the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    import traceback  # Here, since `status` must start quickly.

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        item is interrupted
        for interrupted, frame in itertools.pairwise(frames)
        if not frame.f_globals.get("__name__", "").startswith("aegis_sdc.")
        for value in frame.f_locals.values()
        for item in (value if type(value) is tuple else (value,))
    )


def pass_on_if_from_a_handler(error: BaseException) -> None:
    try:
        if is_for_the_program(error):
            raise error
    finally:
        # A cycle would keep the traceback alive, and with it a checkpoint's hook in PyTorch 2.10.
        del error


@contextlib.contextmanager
def suppress_own(*kinds: type[Exception]) -> Iterator[None]:
    """Takes the place of `contextlib.suppress` in a job. A `TimeoutError` is an `OSError` too."""
    try:
        yield
    except kinds as error:
        pass_on_if_from_a_handler(error)
