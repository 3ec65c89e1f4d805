"""Presents run directories as one HTML page, with no script and nothing to fetch."""

import functools
import json
import os
import shlex
from collections.abc import Mapping
from typing import Any

import jinja2

from aegis_sdc import report as words
from aegis_sdc.page import figures
from aegis_sdc.report import Report

#: The JSON report has the rest.
_FINDINGS_SHOWN = 40
_DEVICES_SHOWN = 64
#: Members that every finding has, or that have a place of their own. The rest are listed as is.
_PLACED = frozenset(
    {"format", "id", "verdict", "sensor", "op", "step", "layer", "part", "device", "hardware"}
    | {"time", "drill", "cause", "attempt", "rank", "host", "pid", "process", "last_clean"}
    | {"evidence", "message", "acknowledged", "blame", "wrong_rows", "elements"}
)
_HEADLINES = {
    "wrong": "A wrong result was computed",
    "software": "Wrong results, on several devices alike",
    "suspect": "A strong signal could not be settled",
    "unreadable": "Some records cannot be read",
    "died": "The job died or hangs",
    "unchecked": "Nothing was checked",
}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        utc=words.utc, plain=_plain, number="{:,.0f}".format, count=words.count
    )
    return environment.get_template("page.html.jinja")


def render(runs: Report) -> str:
    return _template().render(
        runs,
        words=words,
        figures=figures,
        headline=_headline,
        details=_details,
        elements=_elements,
        replay_command=_replay_command,
        findings_shown=_FINDINGS_SHOWN,
        devices_shown=_DEVICES_SHOWN,
    )


def _headline(runs: Report) -> str:
    if known := _HEADLINES.get(runs["status"]["state"]):
        return known
    if words.failed_devices(runs):
        return "Every finding is acknowledged"
    if any(device["drills"] for device in runs["devices"]):
        return "A drill: the injected fault was caught"
    return "Nothing found in what was checked"


def _plain(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_plain(item)}" for name, item in value.items() if item != "")
    if isinstance(value, list):
        return "; ".join(map(_plain, value))
    return value if isinstance(value, str) else json.dumps(value)


def _details(finding: Mapping[str, Any]) -> dict[str, str]:
    return {
        name.replace("_", " ").capitalize(): _plain(value)
        for name, value in finding.items()
        if name not in _PLACED and value is not None
    }


def _elements(finding: Mapping[str, Any]) -> list[list[str]]:
    """The listed elements as a table, its heading first. Each sensor has columns of its own."""
    listed = finding.get("elements")
    rows = [row for row in listed if isinstance(row, dict)] if isinstance(listed, list) else []
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return [columns, *([_plain(row.get(n, "")) for n in columns] for row in rows)] if rows else []


def _replay_command(directory: str, finding: Mapping[str, Any]) -> str:
    return shlex.join(["aegis-sdc", "replay", os.path.join(directory, finding["evidence"])])
