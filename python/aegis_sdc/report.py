"""Reads a run directory, and puts a report into words."""

import datetime
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aegis_sdc import _native

Report = dict[str, Any]

_ROUTES = {
    "fused": "from the accumulators of the fused kernel",
    "wide": "from fp32 accumulators",
    "own": "from the stored output",
}
_RANKS_NAMED = 8


def read_report(directory: str | os.PathLike[str], attempt: int | None = None) -> Report:
    """What `aegis-sdc report --json` prints. Raises RuntimeError if this is no run directory."""
    report: Report = json.loads(_native.read_report(directory, attempt))
    return report


def read_runs(
    directories: Sequence[str | os.PathLike[str]], host: str = "", device: str = ""
) -> Report:
    """What `aegis-sdc report --json` prints for several directories."""
    runs: Report = json.loads(_native.read_runs(directories, scope(host, device)))
    return runs


def scope(host: str, device: str) -> _native.Scope:
    return _native.Scope(printable(host), printable(device))


def printable(text: str) -> str:
    """Names come from users, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def blind_spots(coverage: Mapping[str, Any]) -> str:
    """The kinds of work that none of the run's sensors looks at."""
    segments = " outside checkpointed segments" if "recompute" in coverage else ""
    spots = {
        "matmuls": "matmul" not in coverage,
        "attention": "attention" not in coverage,
        f"convolutions, norms and other element-wise work{segments}": True,
        "the optimizer, collectives": not coverage.get("replica", {}).get("checked"),
        "Triton and custom kernels, flex_attention, and matmuls that Inductor generates": True,
    }
    return ", ".join(spot for spot, blind in spots.items() if blind)


def unchecked_parts(report: Report) -> list[str]:
    """The attempts and ranks in which nothing was checked, where something was in others."""
    checked: dict[int, Counter[int]] = {one["attempt"]: Counter() for one in report["attempts"]}
    for process in report["processes"]:
        checked[process["attempt"]][process["rank"]] += process["checked"]
    parts = []
    for attempt, ranks in checked.items():
        if not (idle := [rank for rank, calls in ranks.items() if not calls]) and ranks:
            continue
        where = f"in attempt {attempt}"
        if len(idle) < len(ranks):
            named = ", ".join(map(str, idle[:_RANKS_NAMED]))
            more = ", ..." if len(idle) > _RANKS_NAMED else ""
            where = f"on {count(len(idle), 'rank')} of attempt {attempt} ({named}{more})"
        parts.append(f"NOTHING WAS CHECKED {where}")
    return parts if checked_anything(report) else []


def checked_anything(report: Report) -> bool:
    return any(row.get("checked") for row in report["coverage"].values())


def checkpoint(report: Report) -> str:
    """The checkpoint to resume from. Empty if no save was recorded."""
    doubted = any(finding["verdict"] != "unrepeatable" for finding in report["findings"])
    if (newest := report["checkpoint"]) is None:
        cause = "complete and from before the first finding" if doubted else "complete"
        return f"none of the {report['checkpoints']} recorded is {cause}" * bool(
            report["checkpoints"]
        )
    more = newest["files"] - len(newest["paths"])
    return (
        ", ".join(newest["paths"])
        + (f" and {more:,} more" if more else "")
        + f", saved at {utc(newest['time'])} after {count(newest['steps'], 'step')} of attempt "
        + f"{newest['attempt']}, is the newest"
        + (" that no finding puts in doubt" if doubted else "")
        + (
            ""
            if newest["settled"]
            else ". Not every rank has recorded its checks as settled that far"
        )
    )


def utc(seconds: float) -> str:
    try:
        moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    except (ValueError, OverflowError, OSError):
        return "an unknown time"
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def checked_share(row: Mapping[str, Any]) -> float:
    return float(row["work_checked"] / row["work_seen"]) if row["work_seen"] else 0.0


def routes(row: Mapping[str, Any]) -> str:
    return _listed({_ROUTES.get(name, name): n for name, n in row["routes"].items()})


def gaps(row: Mapping[str, Any]) -> str:
    """What a sensor saw and did not check."""
    return _listed(
        row["unchecked"]
        | {
            "blocks with inputs that were not finite": row["non_finite_blocks"],
            "flags dropped from a full queue": row["dropped_flags"],
        }
    )


def other_flags(report: Report) -> str:
    return _listed(
        {
            "dismissed as round-off": report["dismissed"],
            "too weak to pursue": report["unsettled"],
            "repeating a listed finding or past the cap": report["unlisted"],
        }
    )


def cost(report: Report) -> str:
    """What checking took, by the governor's own measurements."""
    seconds = dict(report.get("cost", {}))
    if not (elapsed := seconds.pop("elapsed", 0)):
        return ""
    share = seconds.pop("share")
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    parts = ", ".join(f"{name} {taken / elapsed:.2%}" for name, taken in ranked if taken)
    return f"{share:.2%} of the time" + (f" ({parts})" if parts else "")


def gravest_first(findings: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(
        findings,
        key=lambda f: (bool(f["acknowledged"]), f["verdict"] == "unrepeatable", not f["blame"]),
    )


def summarise(report: Report, *, findings_shown: int) -> str:
    """What was checked, what was not, and what was found."""
    lines = [_headline(report), *(f"  {part}" for part in unchecked_parts(report))]
    lines += _coverage(report["coverage"])
    lines += [f"  Cost:        {cost(report)}"] if cost(report) else []
    lines += _outcome(report)
    if report["blame"]["on"] != "nothing" and not report["blame"]["drill"]:
        lines.append(f"  Blame:       {report['blame']['reason']}")
    if "finding" in report["status"]:
        lines.append(f"  Next:        {report['status']['next']}")
    lines += [f"  Warning:     {warning}" for warning in report["warnings"]]
    lines += [f"  Unreadable:  {problem}" for problem in report["problems"]]
    findings = gravest_first(report["findings"])
    shown = findings[:findings_shown]
    lines += [f"\n{_message(finding)}" for finding in shown]
    if shown and (hidden := len(findings) - len(shown)):
        lines.append(f"\n{count(hidden, 'more finding')}: see `aegis-sdc report --json`.")
    return printable("\n".join(lines))


def failed_devices(runs: Report) -> list[dict[str, Any]]:
    return [row for row in runs["devices"] if row["wrong"] or row["software"] or row["suspect"]]


def summarise_runs(runs: Report) -> str:
    """Each run's status, and the devices that failed, the repeat offenders first."""
    lines = [f"{run['directory']}: {run['status']['line']}" for run in runs["runs"]]
    failed = failed_devices(runs)
    lines.append(f"\n{len(failed)} of {count(len(runs['devices']), 'device')} had findings.")
    for device in failed:
        lines.append(
            f"  {device['id']} on {', '.join(device['hosts'])}: "
            f"{count(device['wrong'], 'wrong result')} in "
            + (f"{device['runs_wrong']} of " if device["wrong"] else "")
            + f"{count(device['runs'], 'run')}, {device['suspect']} suspect"
            + (f", {device['software']} blamed on software" if device["software"] else "")
            + (": REPEAT OFFENDER" if device["repeat_offender"] else "")
        )
    return printable("\n".join(lines))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def _message(finding: Mapping[str, Any]) -> str:
    """The process that wrote the advice could not know what other ranks or an operator would do."""
    facts = finding["message"].rpartition("\n  Next:")[0] or finding["message"]
    if record := finding["acknowledged"]:
        return f"{facts}\n  Acknowledged by {record['user']}. {record['note']}".rstrip()
    return str(facts if finding["blame"] and not finding["drill"] else finding["message"])


def _listed(counts: Mapping[str, int]) -> str:
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    return ", ".join(f"{number:,} {name}" for name, number in ranked if number)


def _headline(report: Report) -> str:
    verdicts = [finding["verdict"] for finding in report["findings"]]
    counts = {verdict: verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)}
    nothing = "NOTHING WAS CHECKED, so this run says nothing about its devices"
    if verdicts:
        drill = " (drill)" if all(finding.get("drill") for finding in report["findings"]) else ""
        blind = set(verdicts) == {"unrepeatable"} and not checked_anything(report)
        return f"aegis-sdc: found {_listed(counts)}{drill}" + (f". {nothing}" if blind else "")
    if not checked_anything(report):
        return f"aegis-sdc: {nothing}"
    if report["problems"]:
        return "aegis-sdc: nothing found in what could be read, but some files could not be"
    return "aegis-sdc: nothing found in what was checked"


def _coverage(coverage: Mapping[str, Any]) -> Iterator[str]:
    for sensor, row in coverage.items():
        yield (
            f"  Checked:     {sensor}: {row['checked']:,} of {count(row['seen'], 'call')}, "
            f"{checked_share(row):.0%} of the work{_if_unsized(row)}"
            + (f" ({routes(row)})" if routes(row) else "")
        )
        if gaps(row):
            yield f"  Not checked: {sensor}: {gaps(row)}"
    yield f"  Not seen:    {blind_spots(coverage)}"


def _if_unsized(row: Mapping[str, Any]) -> str:
    """Calls that we cannot look into are counted with no work."""
    unsized = row["checked"] < row["seen"] and row["work_checked"] >= row["work_seen"]
    return " whose size is known" if unsized else ""


def _outcome(report: Report) -> Iterator[str]:
    for attempt in report["attempts"]:
        clean = attempt["last_clean"]
        words = f"last clean step {clean['step']}" if clean else "no step known to be clean"
        states = [
            process["state"]
            for process in report["processes"]
            if process["attempt"] == attempt["attempt"] and process["steps"]
        ]
        for state in ("running", "died", "stopped"):
            if state in states:
                words += f"; {count(states.count(state), 'process')} {state}"
        yield f"  Attempt {attempt['attempt']}:   {count(attempt['steps'], 'step')}, {words}"
    if workers := report.get("unrecorded_workers"):
        yield f"  Not counted: the checks of {count(workers, 'forked worker')} past the cap"
    if words := checkpoint(report):
        yield f"  Checkpoint:  {words}"
    if flags := other_flags(report):
        yield f"  Other flags: {flags}"
