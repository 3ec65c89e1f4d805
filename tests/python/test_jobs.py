"""How processes find their job's attempt, and what a job that checked nothing says."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import aegis_sdc
from aegis_sdc import seats
from aegis_sdc._native import jobs
from aegis_sdc.page import render
from aegis_sdc.report import read_runs, summarise
from records import STATE, Run
from support import watching

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")


def test_ranks_that_race_agree_on_each_attempt(out):
    with concurrent.futures.ProcessPoolExecutor(8, FORK) as pool:
        for start in range(10):
            joined = list(pool.map(join, [out] * 32, range(32)))
            assert sorted(joined) == [(start, False)] * 31 + [(start, True)]


def join(out, rank, job="job", members=""):
    return jobs.join_attempt(str(out), job, str(rank), members)


def test_other_jobs_memberships_and_stopped_attempts_are_not_joined(out):
    assert [join(out, 0, job)[0] for job in "ab"] == [0, 1]
    assert [join(out, 1, job)[0] for job in "ab"] == [0, 1]
    assert [join(out, rank, "a", members)[0] for rank, members in [(2, "3"), (3, "4")]] == [0, 2]
    (out / "attempt-2/WRONG_RESULT").touch()
    assert join(out, 4, "a", "4")[0] == 3
    assert jobs.attempts_of_job(str(out), "a", 1) == [2, 3]


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nnodes 2 --master_addr a --node_rank {} train.py",
        "torchrun --nnodes=1:4 --rdzv-endpoint=a:1 --node-rank={} train.py",
        "accelerate launch --num_machines 2 --main_process_ip a --machine_rank {} train.py",
    ],
)
def test_launchers_of_several_nodes_recognise_each_other(line):
    first, second = (seats.of_launcher(line.format(node).split()) for node in range(2))
    assert first.job == second.job
    assert first.name != second.name
    assert seats.of_launcher(line.replace(" a", " b").replace("=a", "=b").split()).job != first.job


def test_a_job_on_one_node_has_no_other_launcher():
    assert seats.of_launcher(["torchrun", "--master-addr", "a", "train.py"]) is None


def test_one_nodes_wrong_result_ends_the_other_nodes_launcher(command, out):
    def node(number, *line):
        environment = os.environ | {"AEGIS_SDC_JOB": "job", "NODE_RANK": str(number)}
        line = command.line("run", "--out", out, "--", *line)
        return subprocess.Popen(line, env=environment, stdout=subprocess.PIPE)

    waiting = node(0, "sh", "-c", "echo; exec sleep 600")
    try:
        waiting.stdout.readline()
        assert node(1, "touch", out / "attempt-0/WRONG_RESULT").wait(60) == 17
        assert waiting.wait(60) == 17
    finally:
        waiting.terminate()


def test_without_a_launcher_a_restart_is_refused_and_a_new_start_is_not(tmp_path, out):
    """The program stands where torchrun's agent does, and starts each worker as that would."""
    worker = "import sys, aegis_sdc.job as j;"
    worker += "print(j.join(sys.argv[1], None, stops=True, rank=0).attempt)"
    (tmp_path / "agent.sh").write_text(f"""
        for count in 0 1 2; do
          TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=$count "$1" -c '{worker}' "$2"
          echo exit $?
          [ $count != 1 ] || [ -z "$3" ] || touch "$2/attempt-1/WRONG_RESULT"
        done
    """)

    def start(*fault):
        line = ["sh", tmp_path / "agent.sh", sys.executable, out, *fault]
        return subprocess.run(line, capture_output=True, text=True).stdout.split("\n")[:-1]

    assert start("fault") == ["0", "exit 0", "1", "exit 0", "exit 17"]
    os.utime(out / "attempt-1/WRONG_RESULT", (0, os.path.getmtime(out / "attempt-1") - 5))
    assert start() == ["2", "exit 0", "3", "exit 0", "4", "exit 0"]


def multiply(value):
    torch.full((8, 8), value) @ torch.ones(8, 8)


def test_workers_past_the_cap_leave_files_only_for_a_finding(out):
    with watching(out, inject="site=matmul,rate=1,range=1e3:1e30,value=sign"):
        multiply(1.0)
        for value in [1.0] * 66 + [1e6]:
            worker = FORK.Process(target=multiply, args=[value])
            worker.start()
            worker.join()
    report = aegis_sdc.read_report(out)
    assert (len(report["processes"]), report["unrecorded_workers"]) == (1 + 64 + 1, 3)
    assert [finding["verdict"] for finding in report["findings"]] == ["corruption"]


def blind_counts(reason):
    row = STATE["counts"]["coverage"]["matmul"]
    row = row | {"checked": 0, "work_checked": 0, "routes": {}, "unchecked": {reason: row["seen"]}}
    return STATE["counts"] | {"coverage": {"matmul": row}}


def both_forms(out):
    return summarise(aegis_sdc.read_report(out), findings_shown=1), render(read_runs([out]))


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_that_checked_nothing_says_so_and_why(out, finished):
    run = Run(out, counts=blind_counts("in a Triton kernel"), finished=finished, updated=0)
    run.finding(0, verdict="unrepeatable")
    for text in both_forms(out):
        assert "NOTHING WAS CHECKED" in text
        assert "32 in a Triton kernel" in text
        assert "custom kernels" in text


def test_ranks_and_attempts_that_checked_nothing_are_named(out):
    run = Run(out)
    assert not any("NOTHING" in text for text in both_forms(out))
    run.state(2, counts=blind_counts("not sampled"))
    (out / "attempt-1").mkdir()
    for text in both_forms(out):
        assert "NOTHING WAS CHECKED on 1 rank of attempt 0 (2)" in text
        assert "NOTHING WAS CHECKED in attempt 1" in text
