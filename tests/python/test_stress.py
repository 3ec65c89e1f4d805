"""Training under a full disk, faults in every operation, kills, threads and forks.

The arena, and threads without the GIL, are in tests/cpp/stress_test.cpp.
"""

import contextlib
import multiprocessing
import random
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import aegis_sdc
from aegis_sdc._native import offline
from support import same_state, watching

PATIENCE = 120


class Block(torch.nn.Module):
    """Something for every sensor of one rank. It draws on no shared random state."""

    def __init__(self, seed=0, width=32):
        super().__init__()
        self.random = torch.Generator().manual_seed(seed)
        self.weights = torch.nn.ParameterList(self.noise(width, width) / 6 for _ in range(4))
        self.optimizer = torch.optim.SGD(self.parameters(), 0.01)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.random)

    def forward(self, x):
        *projections, last = self.weights
        q, k, v = (x @ weight for weight in projections)
        return (torch.nn.functional.scaled_dot_product_attention(q, k, v).tanh() @ last).tanh()

    def fit(self, steps):
        for _ in range(steps):
            x = self.noise(2, 2, 32, len(self.weights[0]))
            self.optimizer.zero_grad()
            checkpoint(self, x, use_reentrant=False).square().mean().backward()
            self.optimizer.step()
        return [weight.detach().clone() for weight in self.weights]


@pytest.fixture(scope="module")
def processes():
    """Starts processes from one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "aegis_sdc.pytorch.session", "pytest"])
    return context


def exit_code(process):
    process.join(PATIENCE)
    process.kill()
    return process.exitcode


def run(context, program, *arguments):
    process = context.Process(target=program, args=arguments)
    process.start()
    return exit_code(process)


def ids(findings):
    return sorted(finding["id"] for finding in findings)


@contextlib.contextmanager
def full_disk():
    """No file can grow, the job's log included."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def stay_healthy_on_a_full_disk(out):
    expected = Block().fit(4)
    with watching(out, on_sdc="stop") as guard, full_disk():
        block = Block()
        block.fit(2)
        with guard.checkpoint("elsewhere"):
            pass
        assert same_state(block.fit(2), expected)
        guard.close()
    assert guard.report()["warnings"]


def test_a_full_disk_changes_no_bit_and_is_not_taken_for_a_clean_run(processes, command, out):
    assert run(processes, stay_healthy_on_a_full_disk, out) == 0
    assert command("status", out).returncode == 2


def meet_a_fault_on_a_full_disk(out, on_sdc):
    guard = watching(out, on_sdc=on_sdc, inject="site=matmul,step=1,value=add:0.5")
    block = Block()
    with full_disk():
        block.fit(3)
        guard.verify()
    block.fit(3)


@pytest.mark.parametrize(("on_sdc", "code"), [("stop", 17), ("report", 0)])
def test_a_finding_outlasts_a_full_disk(processes, out, on_sdc, code):
    assert run(processes, meet_a_fault_on_a_full_disk, out, on_sdc) == code
    report = aegis_sdc.read_report(out)
    assert ("corruption", "matmul", 1) in [
        (finding["verdict"], finding["sensor"], finding["step"]) for finding in report["findings"]
    ]
    assert report["problems"] == []
    assert (report["steps"] == 6) == (on_sdc == "report")


def test_the_launcher_keeps_the_exit_code_when_its_log_is_full(command):
    with open("/dev/full", "w") as full:
        line = command.line("run", "--", "sh", "-c", "exit 3")
        assert subprocess.run(line, cwd=command.folder, stderr=full).returncode == 3


@pytest.mark.parametrize("when", ["rate=1", "always"])
@pytest.mark.parametrize("site", ["matmul", "store", "attention", "saved"])
def test_training_goes_on_through_a_fault_in_every_operation(out, site, when):
    with watching(out, inject=f"site={site},{when},value=add:0.5") as guard:
        Block().fit(10)
    report = aegis_sdc.read_report(out)
    assert (report["steps"], report["problems"], report["warnings"]) == (10, [], {})
    assert report["findings"]
    assert ids(report["findings"]) == ids(guard.findings)


def test_a_fault_in_every_operation_stops_training_if_asked(out):
    with (
        pytest.raises(aegis_sdc.WrongResult),
        watching(out, on_sdc="stop", inject="site=matmul,rate=1,value=add:0.5"),
    ):
        Block().fit(100_000)
    assert aegis_sdc.read_report(out)["last_clean_step"] is None


def find_faults_for_ever(out, known, first_known):
    guard = watching(out, inject="site=matmul,rate=0.3,value=add:0.5")
    block = Block()
    while True:
        block.fit(1)
        known.value = len(guard.findings)
        if known.value:
            first_known.release()


def test_no_kill_loses_a_finding_or_leaves_half_a_bundle(processes, out):
    moments = random.Random(0)
    counts = []
    for _ in range(8):
        known, first_known = processes.RawValue("q"), processes.Semaphore(0)
        process = processes.Process(target=find_faults_for_ever, args=(out, known, first_known))
        process.start()
        started = first_known.acquire(timeout=PATIENCE)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        assert (started, exit_code(process)) == (True, -9)
        counts.append(known.value)
    report = aegis_sdc.read_report(out)
    for attempt, count in enumerate(counts):
        assert sum(finding["attempt"] == attempt for finding in report["findings"]) >= count
    assert all("cut off" in problem for problem in report["problems"])
    bundles = {finding["evidence"] for finding in report["findings"]} - {None}
    assert bundles
    for bundle in bundles:
        assert '"problem"' not in offline.describe_bundle(out / bundle)


@pytest.mark.parametrize("budget", ["full", "5%"])
def test_threads_that_train_at_once_keep_their_bits(out, budget):
    expected = [Block(seed).fit(10) for seed in range(6)]
    with watching(out, budget=budget) as guard, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda seed: Block(seed).fit(10), range(6)))
    assert all(map(same_state, results, expected))
    assert (guard.findings, guard.report()["warnings"]) == ([], {})


def train_on_a_pool_of_threads(out):
    torch.set_num_threads(3)
    expected = Block(width=512).fit(2)
    with watching(out) as guard:
        assert same_state(Block(width=512).fit(2), expected)
    assert (guard.findings, guard.report()["warnings"]) == ([], {})
    assert guard.report()["coverage"]["matmul"]["checked"] > 0


def test_checks_that_share_pytorchs_threads_change_no_bit(processes, out):
    assert run(processes, train_on_a_pool_of_threads, out) == 0


def multiply():
    torch.ones(32, 32) @ torch.ones(32, 32)


def fork_amid_faults(out, children):
    guard = watching(out, inject="site=matmul,rate=1,value=add:0.5")
    done = threading.Event()

    def keep_the_verifier_busy():
        while not done.is_set():
            multiply()
            guard.verify()

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(keep_the_verifier_busy) for _ in range(2)]
        try:
            for _ in range(children):
                assert run(multiprocessing.get_context("fork"), multiply) == 0
        finally:
            done.set()
    for thread in busy:
        thread.result()


def test_children_forked_at_any_moment_report_their_own_findings(processes, out):
    assert run(processes, fork_amid_faults, out, 12) == 0
    findings = aegis_sdc.read_report(out)["findings"]
    assert len({finding["pid"] for finding in findings}) == 1 + 12
    assert len(set(ids(findings))) == len(findings)
