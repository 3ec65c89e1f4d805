"""Tells the program's exceptions from ours, where we catch our own."""

import itertools
import traceback


def pass_on_if_from_a_handler(error: BaseException) -> None:
    """A signal handler of the program may raise, as for a timeout, while our code runs.

    It is known by its argument: Python gives it the frame that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        if frame.f_globals.get("__name__", "").startswith("aegis_sdc."):
            continue
        for value in frame.f_locals.values():
            if any(item is interrupted for item in (value if type(value) is tuple else (value,))):
                raise error
