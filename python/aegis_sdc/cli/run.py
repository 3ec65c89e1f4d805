import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from aegis_sdc.cli.errors import refuse
from aegis_sdc.log import tell
from aegis_sdc.report import read_runs, summarise
from aegis_sdc.settings import Settings

#: Options after the first word of the command are the command's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _metrics_writer(path: Path, out: str) -> Callable[[], None]:
    """Raise OSError now if the file cannot be written. A later failure is one warning."""
    from aegis_sdc.metrics import write_metrics

    warned = False

    def write() -> None:
        write_metrics(read_runs([out]), path)

    def refresh() -> None:
        nonlocal warned
        try:
            write()
        except Exception as error:
            if not warned:
                tell(f"aegis-sdc: warning: the metrics are stale: {error}")
            warned = True

    write()
    return refresh


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)
    ] = None,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="Findings, evidence and counters. A restart appends.")
    ] = Settings.out,
    budget: Annotated[
        str, typer.Option(metavar="N%|full", help="Share of step time that checks may take.")
    ] = Settings.budget,
    on_sdc: Annotated[
        str,
        typer.Option(
            metavar="stop|report", help="Whether a wrong result ends the job, with exit code 17."
        ),
    ] = Settings.on_sdc,
    gate: Annotated[
        bool,
        typer.Option(
            "--gate", help="Apply no optimizer step until every rank's checks are settled."
        ),
    ] = Settings.gate,
    attention: Annotated[
        str,
        typer.Option(
            metavar="own|fused",
            help="The job's own attention kernels, or ours, which also check their scores.",
        ),
    ] = Settings.attention,
    inject: Annotated[
        str,
        typer.Option(
            metavar="SPEC", help="A fault drill, such as site=matmul,step=5,value=add:0.01."
        ),
    ] = Settings.inject,
    on_finding: Annotated[
        str,
        typer.Option(
            metavar="COMMAND",
            help="A shell command to run on a finding, which it gets in AEGIS_SDC_* variables.",
        ),
    ] = Settings.on_finding,
    metrics: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep a Prometheus text file up to date."),
    ] = None,
) -> int:
    """Protect a command, such as python or torchrun, with no change to its script."""
    from aegis_sdc.launcher import Job

    if not command:
        return refuse("no command to run; for example: aegis-sdc run -- python train.py")
    if shutil.which(command[0]) is None:
        return refuse(f"'{command[0]}' was not found, or is not executable")
    try:
        refresh = _metrics_writer(metrics, out) if metrics else lambda: None
        job = Job(command, Settings(out, budget, on_sdc, inject, on_finding, gate, attention))
    except (ValueError, OSError) as error:
        return refuse(error)
    code = job.wait(refresh)
    if not job.membership.founded:
        # Another launcher of this job prints the summary for all.
        return code
    try:
        summary = summarise(job.report(), findings_shown=1)
    except RuntimeError as error:
        summary = f"aegis-sdc: no summary: {error}"
    tell(f"\n{summary}")
    return code
