"""Two ranks on Gloo, in each of PyTorch's ways to train and under each launcher."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import aegis_sdc
from parallel_training import DRILL, FAULTY_STEP, STACKS, STEPS

PROGRAM = Path(__file__).with_name("parallel_training.py")
FOREVER = 10**6
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*options):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *options]


def drill(out):
    return ["run", "--out", out, "--budget", "full", "--inject", DRILL, "--"]


def assert_names_rank_1_alone(report, attempt=0):
    found = [(f["verdict"], f["attempt"], f["rank"], f["step"]) for f in report["findings"]]
    assert found == [("corruption", attempt, 1, FAULTY_STEP)]
    assert [one["attempt"] for one in report["attempts"]] == list(range(attempt + 1))
    assert report["blame"]["on"] == "device"


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """One launch, with `protect()` and no launcher of ours."""
    folder = tmp_path_factory.mktemp("stacks")
    line = [*torchrun(), PROGRAM, "compare", folder]
    subprocess.run(line, check=True, timeout=600, env=os.environ | LOOPBACK)
    return folder


@pytest.mark.parametrize("stack", STACKS)
def test_healthy_ranks_keep_their_bits_and_share_one_attempt(compared, stack):
    for rank in range(2):
        plain, protected, _ = json.loads((compared / f"digests-{rank}.json").read_text())[stack]
        assert plain == protected
    report = aegis_sdc.read_report(compared / stack / "healthy")
    assert (report["findings"], report["last_clean_step"]) == ([], STEPS - 1)
    assert [(one["attempt"], one["rank"]) for one in report["processes"]] == [(0, 0), (0, 1)]
    assert all(one["checked"] >= 4 * STEPS for one in report["processes"])


@pytest.mark.parametrize("stack", STACKS)
def test_a_fault_is_confirmed_on_its_rank_and_step(compared, stack):
    report = aegis_sdc.read_report(compared / stack / "faulty")
    assert_names_rank_1_alone(report)
    assert report["last_clean_step"] == FAULTY_STEP - 1


@pytest.mark.parametrize(
    ("stack", "each_step"), [("ddp", 0), ("gpipe", 1), ("1f1b", 1), ("interleaved", 3)]
)
def test_a_stage_offers_the_waits_for_its_first_activations_and_gradients(
    compared, stack, each_step
):
    for rank in range(2):
        *_, offered = json.loads((compared / f"digests-{rank}.json").read_text())[stack]
        assert offered == each_step * STEPS


def test_a_fault_on_one_rank_spoils_the_checkpoint_that_another_records(compared):
    checkpoint = aegis_sdc.read_report(compared / "fsdp2/faulty")["checkpoint"]
    assert checkpoint["paths"] == [str(compared / f"saved-{FAULTY_STEP}")]


def test_a_crash_is_restarted_as_a_new_attempt_and_a_wrong_result_is_not(command, out):
    line = [*drill(out), *torchrun("--max-restarts=5"), PROGRAM, "train", "ddp", FOREVER]
    result = command(*line, env=os.environ | LOOPBACK | {"CRASH_AT": "0"})
    assert result.returncode == 17, result.stderr
    assert_names_rank_1_alone(aegis_sdc.read_report(out), attempt=1)
    assert "Attempt 0:" in result.stderr
    assert "Attempt 1:" in result.stderr


def test_accelerate_ends_with_a_wrong_result(command, out):
    pytest.importorskip("accelerate")
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    line = [*drill(out), *launch, PROGRAM, "train", "tensor_parallel", FOREVER]
    result = command(*line, env=os.environ | LOOPBACK)
    assert result.returncode == 17, result.stderr
    assert_names_rank_1_alone(aegis_sdc.read_report(out))


def test_a_launcher_per_slurm_task_makes_one_job_with_one_summary(command, out):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "MASTER_ADDR": "127.0.0.1"}
    step |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": free_port()}
    tasks = [
        subprocess.Popen(
            command.line(*drill(out), sys.executable, PROGRAM, "train", "1f1b", FOREVER),
            env=os.environ | LOOPBACK | step | {"SLURM_PROCID": str(task)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for task in range(2)
    ]
    try:
        printed = "".join(task.communicate(timeout=300)[1] for task in tasks)
    finally:
        for task in tasks:
            task.terminate()
    assert [task.returncode for task in tasks] == [17, 17]
    assert printed.count("aegis-sdc: found 1 corruption") == 1
    assert_names_rank_1_alone(aegis_sdc.read_report(out))
