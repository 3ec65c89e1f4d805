"""Messages from inside a job, whose log may be on a full disk or a closed pipe."""

from aegis_sdc.signals import suppress_own


def tell(text: str) -> None:
    """Write a line to standard error, and never fail.

    What `sys.stderr` fails to write stays in its buffer, and changes the exit code to 120.
    """
    with suppress_own(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(f"{text}\n".encode(errors="backslashreplace"))
