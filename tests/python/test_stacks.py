"""Two ranks on Gloo, in each of PyTorch's ways to train and under each launcher."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import aegis_sdc
from aegis_sdc._native import Guard
from parallel_training import STACKS, Training
from ranks_support import LOOPBACK
from support import verdicts, watching

PROGRAM = Path(__file__).with_name("parallel_training.py")
FOREVER = 10**6
STEPS = 5
FAULTY_STEP = 3
#: Large enough to show in a stored bf16 output, which is all that some CPUs let us see.
FAULT = f"step={FAULTY_STEP},rank=1,value=add:8"
DRILL = f"site=matmul,{FAULT}"
IMPORTS = [f"torch.distributed.{name}" for name in ("fsdp", "pipelining", "tensor.parallel")]


@pytest.fixture
def port():
    """It stays bound, so that no other test is given it before the job's store listens there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


def torchrun(port, *options):
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *options]


def drill(out):
    return ["run", "--out", out, "--budget", "full", "--inject", DRILL, "--"]


def assert_names_rank_1_alone(report, attempt=0):
    found = [(f["verdict"], f["attempt"], f["rank"], f["step"]) for f in report["findings"]]
    assert found == [("corruption", attempt, 1, FAULTY_STEP)]
    assert [one["attempt"] for one in report["attempts"]] == list(range(attempt + 1))
    assert report["blame"]["on"] == "device"


@contextlib.contextmanager
def bubbles():
    """Lists the calls of the library's `bubble`, and lets them through."""
    calls, original = [], Guard.bubble
    Guard.bubble = lambda guard: calls.append(original(guard))
    yield calls
    Guard.bubble = original


def train(stack, saves=None):
    training = Training(stack)
    for step in range(STEPS):
        training.step()
        if saves:
            dcp.save(training.model.state_dict(), checkpoint_id=saves / f"saved-{step + 1}")
    return [training.digest(), hash(tuple(torch.get_rng_state().tolist()))]


def compare(me):
    """Each stack plainly, protected, and with a fault on rank 1."""
    me.init()
    folder, results = Path(me.folder), {}
    for stack in STACKS:
        plain = train(stack)
        with aegis_sdc.protect(folder / stack / "healthy", budget="full"), bubbles() as offered:
            results[stack] = [plain == train(stack), len(offered)]
        options = {"budget": "full", "on_sdc": "report", "inject": DRILL}
        with aegis_sdc.protect(folder / stack / "faulty", **options):
            train(stack, folder if stack == "fsdp2" else None)
    return results


@pytest.fixture(scope="module")
def compared(jobs, tmp_path_factory):
    outcome = jobs.run(compare, 2, tmp_path_factory.mktemp("stacks"), imports=IMPORTS)
    return outcome.out.parent, outcome.results


@pytest.mark.parametrize("stack", STACKS)
def test_healthy_ranks_keep_their_bits_and_share_one_attempt(compared, stack):
    folder, results = compared
    assert [each[stack][0] for each in results] == [True, True]
    report = aegis_sdc.read_report(folder / stack / "healthy")
    assert (report["findings"], report["last_clean_step"]) == ([], STEPS - 1)
    assert [(one["attempt"], one["rank"]) for one in report["processes"]] == [(0, 0), (0, 1)]
    assert all(one["checked"] >= 4 * STEPS for one in report["processes"])


@pytest.mark.parametrize("stack", STACKS)
def test_a_fault_is_confirmed_on_its_rank_and_step(compared, stack):
    report = aegis_sdc.read_report(compared[0] / stack / "faulty")
    assert_names_rank_1_alone(report)
    assert report["last_clean_step"] == FAULTY_STEP - 1


@pytest.mark.parametrize(
    ("stack", "each_step"),
    [("ddp", 0), ("gpipe", 1), ("1f1b", 1), ("interleaved", 3), ("zero_bubble", 3), ("zbv", 2)],
)
def test_a_stage_offers_the_waits_for_its_first_activations_and_gradients(
    compared, stack, each_step
):
    assert [each[stack][1] for each in compared[1]] == [each_step * STEPS] * 2


def test_a_replay_waits_for_the_next_bubble_in_a_program_that_offers_them(out):
    with watching(out, inject="site=matmul,step=0,value=add:1") as guard:
        guard.bubble()
        torch.randn(64, 64) @ torch.randn(64, 64)
        for offer in [guard.step] * 5 + [guard.bubble] * 500:
            if not guard.findings:
                time.sleep(0.02)
                offer()
    assert verdicts(guard) == [("corruption", 0)]
    assert guard.report()["replays"] == {"in_bubbles": 1, "between_steps": 0, "elsewhere": 0}


def test_a_fault_on_one_rank_spoils_the_checkpoint_that_another_records(compared):
    checkpoint = aegis_sdc.read_report(compared[0] / "fsdp2/faulty")["checkpoint"]
    assert checkpoint["paths"] == [str(compared[0] / f"saved-{FAULTY_STEP}")]


def gated(me, stack, part):
    me.protect(on_sdc="stop", gate=True, inject=f"site=matmul:{part},{FAULT}")
    training, digests = Training(stack), []
    # The other rank may be in a collective when the faulty one goes.
    with contextlib.suppress(aegis_sdc.WrongResult, RuntimeError):
        for _ in range(STEPS):
            training.step()
            digests.append(training.digest())
    me.leave([len(digests), training.digest() == digests[-1]])


@pytest.mark.parametrize("part", ["forward", "wgrad"])
@pytest.mark.parametrize("stack", ["ddp", "fsdp2", "tensor_parallel", "1f1b"])
def test_the_gate_keeps_the_last_clean_state(jobs, tmp_path, stack, part):
    outcome = jobs.run(gated, 2, tmp_path, imports=IMPORTS, stack=stack, part=part)
    assert outcome.results == [[FAULTY_STEP, True]] * 2
    assert_names_rank_1_alone(aegis_sdc.read_report(outcome.out))


def test_a_crash_is_restarted_as_a_new_attempt_and_a_wrong_result_is_not(command, out, port):
    line = [*drill(out), *torchrun(port, "--max-restarts=2"), PROGRAM, "ddp", FOREVER]
    result = command(*line, env=os.environ | LOOPBACK | {"CRASH_AT": "0"})
    assert result.returncode == 17, result.stderr
    assert_names_rank_1_alone(aegis_sdc.read_report(out), attempt=1)
    assert "Attempt 0:" in result.stderr
    assert "Attempt 1:" in result.stderr


def test_accelerate_ends_with_a_wrong_result(command, out, port):
    pytest.importorskip("accelerate")
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    line = [*drill(out), *launch, PROGRAM, "tensor_parallel", FOREVER]
    result = command(*line, env=os.environ | LOOPBACK)
    assert result.returncode == 17, result.stderr
    assert_names_rank_1_alone(aegis_sdc.read_report(out))


def test_a_launcher_per_slurm_task_makes_one_job_with_one_summary(command, out, port):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "MASTER_ADDR": "127.0.0.1"}
    step |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": port}
    tasks = [
        subprocess.Popen(
            command.line(*drill(out), sys.executable, PROGRAM, "1f1b", FOREVER),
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
