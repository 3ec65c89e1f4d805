"""What a run directory means: status, acknowledgements, blame and repeat offenders."""

import copy
import json
import os
import subprocess
import sys
import time

import pytest
import torch

from aegis_sdc import read_report
from aegis_sdc.report import blind_spots, read_runs, summarise, summarise_runs
from records import ODD_NAME, ROOT, STATE, Run, status, uuid
from support import watching

EXAMPLES = ROOT / "examples/monitoring"


def outcome(*directories, **scope):
    answer = status(*directories, **scope)
    return answer["code"], answer["state"]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"verdict": "corruption"}, (1, "wrong")),
        ({"verdict": "reproducible"}, (1, "wrong")),
        ({"verdict": "suspect"}, (2, "suspect")),
        ({"verdict": "unrepeatable"}, (0, "finished")),
        ({"verdict": "corruption", "drill": True}, (0, "finished")),
        ({"verdict": "suspect", "drill": True}, (0, "finished")),
    ],
)
def test_each_verdict_has_its_exit_code(out, members, expected):
    Run(out).finding(1, **members)
    assert outcome(out) == expected


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ({"host": "node1"}, (1, "wrong")),
        ({"host": "NODE1.example.org"}, (1, "wrong")),
        ({"host": "node0"}, (0, "finished")),
        ({"host": "node1.example.com"}, (2, "absent")),
        ({"host": "node"}, (2, "absent")),
        ({"device": uuid(3)}, (1, "wrong")),
        ({"device": "00000000:03:00.0"}, (1, "wrong")),
        ({"device": uuid(2)}, (0, "finished")),
        ({"host": "node0", "device": "cuda:1"}, (0, "finished")),
        ({"host": "node1", "device": "cuda:1"}, (1, "wrong")),
        ({"device": uuid(9)}, (2, "absent")),
    ],
)
def test_status_answers_for_one_host_or_device(out, scope, expected):
    Run(out).finding(3)
    assert outcome(out, **scope) == expected


def test_the_line_names_the_device_early_and_stays_one_line(out, command):
    run = Run(out)
    run.finding(3)
    assert uuid(3) in status(out)["line"][:80]
    run.finding(0, host=ODD_NAME, step=0, layer="other")
    result = command("status", out)
    assert result.returncode == 1
    assert result.stdout[:-1].isprintable()


def test_a_running_job_differs_from_one_that_died_or_checked_nothing(out):
    run = Run(out, finished=False)
    assert outcome(out) == (0, "running")
    run.state(2, finished=False, updated=time.time() - 600)
    assert outcome(out) == (2, "died")
    assert outcome(out, host="node0") == (0, "running")
    run.state(2, finished=False, updated=time.time() - 600, steps=0)
    assert outcome(out) == (0, "running")

    (out / "attempt-1").mkdir()
    assert outcome(out) == (2, "unchecked")
    counts = copy.deepcopy(STATE["counts"])
    counts["coverage"]["matmul"]["checked"] = 0
    run.state(0, attempt=1, counts=counts, started=time.time() + 1)
    assert outcome(out) == (2, "unchecked")


def test_a_killed_process_on_this_host_is_dead_at_once(out):
    with watching(out):
        torch.ones(8, 8) @ torch.ones(8, 8)
    (path,) = out.glob("*/*.state.json")
    state = json.loads(path.read_text()) | {"finished": False}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        path.write_text(json.dumps(state | {"pid": process.pid}))
        assert outcome(out) == (0, "running")
    assert outcome(out) == (2, "died")


def test_ranks_that_were_stopped_for_a_drill_did_not_die(out):
    Run(out, finished=False, updated=1.0, on_sdc="stop").finding(0, drill=True)
    assert outcome(out) == (0, "finished")


def test_a_restart_clears_a_death_but_not_a_wrong_result(out):
    run = Run(out, finished=False, updated=1.0)
    run.state(0, attempt=1)
    assert outcome(out) == (0, "finished")
    run.finding(3)
    assert outcome(out) == (1, "wrong")
    assert "step 1 of attempt 0" in status(out)["next"]


def test_acknowledging_clears_the_status_and_keeps_the_record(out, command):
    run = Run(out)
    run.finding(0)
    second = run.finding(3, layer="other")
    assert command("status", out, "--acknowledge", "--host=node0", "--note=RMA 7").returncode == 0
    assert outcome(out) == (1, "wrong")
    assert command("status", out, "--acknowledge", "--finding", "none").returncode == 64
    assert command("status", out, "--acknowledge", "--finding", second).returncode == 0
    report = read_report(out)
    assert [finding["acknowledged"]["note"] for finding in report["findings"]] == ["RMA 7", ""]
    assert "out of service" not in summarise(report, findings_shown=2)
    run.finding(0)
    assert outcome(out) == (1, "wrong")


@pytest.mark.parametrize(
    ("ranks", "findings", "blame"),
    [
        (4, [], "nothing"),
        (4, [(1, "corruption", 2), (1, "corruption", 3)], "device"),
        (4, [(1, "reproducible", 2)], "device"),
        (1, [(0, "reproducible", 2)], "unclear"),
        (4, [(0, "corruption", 2), (1, "corruption", 3)], "unclear"),
        (4, [(0, "corruption", 2), (1, "corruption", 2)], "software"),
        (4, [(0, "reproducible", 2), (1, "reproducible", 3)], "software"),
        (4, [(0, "corruption", 2), (1, "corruption", 3), (2, "corruption", 4)], "software"),
        (4, [(0, "suspect", 2), (1, "suspect", 2), (2, "corruption", 2)], "device"),
    ],
)
def test_blame_follows_the_pattern(out, ranks, findings, blame):
    run = Run(out, ranks)
    for rank, verdict, step in findings:
        run.finding(rank, verdict=verdict, step=step)
    report = read_report(out)
    assert report["blame"]["on"] == blame
    assert ("out of service" in summarise(report, findings_shown=9)) == (blame == "device")


def test_neither_a_drill_nor_a_software_fault_hides_a_faulty_device(out):
    run = Run(out)
    for rank in range(3):
        run.finding(rank, layer="buggy", step=1)
        run.finding(rank, drill=True)
    assert outcome(out) == (1, "software")
    run.finding(3)
    assert outcome(out) == (1, "wrong")
    assert read_report(out)["blame"]["devices"] == [uuid(3)]


def test_repeat_offenders_go_by_uuid(tmp_path):
    a, b, c = (Run(tmp_path / name) for name in "abc")
    a.finding(1)
    b.finding(1, host="moved", device="cuda:7")
    b.finding(2, layer="other")
    c.finding(2, drill=True)
    runs = read_runs([a.path, b.path, b.path / ".", c.path, tmp_path / "missing"])
    assert [row["id"] for row in runs["devices"] if row["repeat_offender"]] == [uuid(1)]
    assert [run["status"]["code"] for run in runs["runs"]] == [1, 1, 0, 2]
    assert "2 wrong results in 2 of 3 runs, 0 suspect: REPEAT OFFENDER" in summarise_runs(runs)
    assert outcome(c.path, Run(tmp_path / "small", 1).path, host="node1") == (0, "finished")


def test_blind_spots_follow_the_sensors():
    assert "attention" in blind_spots({"matmul": {}}).split(", ")
    assert "the optimizer" in blind_spots({"replica": {"checked": 0}})
    assert "the optimizer" not in blind_spots({"replica": {"checked": 1}})
    assert "checkpointed" not in blind_spots({"matmul": {}})
    wider = blind_spots({"matmul": {}, "attention": {}, "recompute": {}})
    assert "attention" not in wider.split(", ")
    assert "element-wise work outside checkpointed segments" in wider


def test_status_imports_nothing_slow(out):
    Run(out)
    line = [sys.executable, "-X", "importtime", "-m", "aegis_sdc", "status", out]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in log.splitlines()}
    assert "aegis_sdc.report" in imported
    assert not imported & {"torch", "jinja2", "prometheus_client", "psutil", "rich", "typer"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["run", "--host", "node0"], 0),
        (["--json", f"--device={uuid(3)}", "--", "run"], 1),
        (["run", "--hots", "node0"], 64),
        (["run", "--note", "without acknowledging"], 64),
        ([], 64),
    ],
)
def test_the_arguments_of_status(out, command, arguments, code):
    Run(out).finding(3)
    assert command("status", *arguments).returncode == code


def test_the_epilog_drains_only_the_node_with_a_faulty_device(tmp_path):
    Run(tmp_path / "1").finding(3)
    software = Run(tmp_path / "2")
    for rank in range(4):
        software.finding(rank)
    Run(tmp_path / "3", finished=False, updated=1.0)
    program = tmp_path / "aegis-sdc"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m aegis_sdc "$@"\n')
    program.chmod(0o755)

    def epilog(job, node):
        variables = {"AEGIS_SDC": str(program), "AEGIS_SDC_RUNS": str(tmp_path)}
        variables |= {"SLURM_JOB_ID": job, "SLURMD_NODENAME": node}
        return subprocess.run(EXAMPLES / "slurm-epilog.sh", env=os.environ | variables).returncode

    assert [epilog(job, "node1") for job in "1234"] == [1, 0, 0, 0]
    assert epilog("1", "node0") == 0


@pytest.mark.parametrize(("second_started", "clean"), [(150, 2), (250, 8)])
def test_attempts_that_ran_side_by_side_share_their_last_clean_step(out, second_started, clean):
    run = Run(out, ranks=0)
    for attempt, started, step in [(0, 100, 2), (1, second_started, 8)]:
        moment = {"attempt": attempt, "step": step, "time": started + step}
        run.state(attempt, attempt, started=started, updated=started + 100, last_clean=moment)
    assert read_report(out)["last_clean_step"] == clean
