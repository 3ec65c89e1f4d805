"""Saves settle the pending checks, and the report names the checkpoint to resume from."""

import json
import shutil
import threading

import jsonschema
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import save

import aegis_sdc
from aegis_sdc.page import render
from aegis_sdc.report import read_runs, summarise
from records import ROOT, Run, status
from support import watching

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
DRILL = "site=matmul,step=2,value=add:0.5"
LARGE_VALUES = "site=matmul,rate=1,range=1e3:1e30,value=sign"


def save_by_hand(guard, state, path):
    with guard.checkpoint(path):
        path.write_bytes(state["weight"].cpu().numpy().tobytes())


SAVERS = {
    "torch": lambda _, state, path: torch.save({"model": state}, path),
    "imported early": lambda _, state, path: save(state, f=str(path)),
    "safetensors": lambda _, state, path: safetensors.torch.save_file(state, path),
    "distributed": lambda _, state, path: dcp.save(state, checkpoint_id=path),
    "writer": lambda _, state, path: dcp.save(state, storage_writer=dcp.FileSystemWriter(path)),
    "async": lambda _, state, path: finish(dcp.async_save(state, checkpoint_id=path)),
    "by hand": save_by_hand,
}


def finish(future):
    """`result()` may return before the callbacks have run."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    assert done.wait(60)


def train(steps, after_step, device="cpu"):
    model = torch.nn.Linear(64, 64, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        model(torch.randn(64, 64, device=device)).square().mean().backward()
        optimizer.step()
        after_step(model.state_dict(), step + 1)


def named(out):
    checkpoint = aegis_sdc.read_report(out)["checkpoint"]
    return checkpoint and [path.rpartition("/")[2] for path in checkpoint["paths"]]


@pytest.mark.parametrize("saver", SAVERS)
def test_a_pending_wrong_result_prevents_the_save(device, out, tmp_path, saver):
    def after_step(state, steps):
        if steps == 2:
            square_large_values(device)
        SAVERS[saver](guard, state, tmp_path / str(steps))

    guard = aegis_sdc.protect(out, budget="full", inject=LARGE_VALUES)
    with pytest.raises(aegis_sdc.WrongResult), guard:
        train(3, after_step, device)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "run"]
    assert named(out) == ["1"]


def square_large_values(device="cpu"):
    a = torch.full((64, 64), 100.0, device=device)
    return a @ a


@pytest.mark.parametrize("saver", SAVERS)
def test_the_newest_checkpoint_before_the_fault_is_named(out, tmp_path, saver):
    with watching(out, inject=DRILL) as guard:
        train(5, lambda state, steps: SAVERS[saver](guard, state, tmp_path / f"after-{steps}"))
    report = aegis_sdc.read_report(out)
    assert (named(out), report["checkpoints"]) == (["after-2"], 5)
    assert report["checkpoint"]["settled"]
    assert "after-2, saved at" in summarise(report, findings_shown=0)


def test_the_records_follow_the_schema_and_reach_the_page(out, tmp_path):
    with watching(out, inject=DRILL):
        train(3, lambda state, steps: torch.save(state, tmp_path / f"<{steps}>\udcff"))
    schema = json.loads((ROOT / "docs/formats.schema.json").read_text())
    jsonschema.validate(aegis_sdc.read_report(out), schema)
    (record,) = out.glob("attempt-0/*.checkpoints.json")
    jsonschema.validate(json.loads(record.read_text()), schema | {"$ref": "#/$defs/checkpoints"})
    assert "&lt;2&gt;" in render(read_runs([out]))


def test_a_path_that_was_overwritten_after_the_fault_is_not_named(out, tmp_path):
    with watching(out, inject=DRILL):
        train(4, lambda state, _: torch.save(state, tmp_path / "last"))
    assert named(out) is None
    assert "none of the 1 recorded" in summarise(aegis_sdc.read_report(out), findings_shown=0)


def test_a_save_that_fails_is_not_named(out, tmp_path):
    def after_step(state, steps):
        torch.save(state | ({"odd": threading.Lock()} if steps == 2 else {}), tmp_path / str(steps))

    with watching(out), pytest.raises(TypeError, match="pickle"):
        train(2, after_step)
    assert named(out) == ["1"]


def test_a_file_that_is_already_open_is_written_before_the_stop(out, tmp_path):
    def after_step(state, _steps):
        with (tmp_path / "last").open("wb") as file:
            square_large_values()
            torch.save(state, file)

    guard = aegis_sdc.protect(out, budget="full", inject=LARGE_VALUES)
    with pytest.raises(aegis_sdc.WrongResult), guard:
        train(1, after_step)
    assert torch.load(tmp_path / "last").keys() == {"weight", "bias"}


def test_samples_and_pickles_are_no_checkpoints(out, tmp_path):
    def after_step(state, _steps):
        torch.save({"logits": state["weight"], "tokens": [1, 2]}, tmp_path / "sample")
        safetensors.torch.save_file({"logits": state["weight"]}, tmp_path / "other")
        torch.serialization.pickle.dumps(state)

    with watching(out):
        train(2, after_step)
    assert aegis_sdc.read_report(out)["checkpoints"] == 0


def test_losing_the_run_directory_loses_no_checkpoint(out, tmp_path, capfd):
    with watching(out):
        shutil.rmtree(out)
        train(2, lambda state, steps: torch.save(state, tmp_path / str(steps)))
    assert (tmp_path / "2").exists()
    assert capfd.readouterr().err.count("a checkpoint is not recorded") == 1


def test_only_the_newest_saves_are_kept(out, tmp_path):
    with watching(out):
        train(40, lambda state, steps: torch.save(state, tmp_path / str(steps)))
    assert (named(out), aegis_sdc.read_report(out)["checkpoints"]) == (["40"], 32)


def record(run, rank, attempt, *saves):
    members = ("path", "steps", "time", "complete")
    saves = [dict(zip(members, save, strict=True)) for save in saves]
    content = {"format": 1, "attempt": attempt, "rank": rank, "saves": saves}
    run.file(rank, "checkpoints.json", attempt).write_text(json.dumps(content))


def test_every_rank_must_have_finished_its_shard(out):
    run = Run(out, ranks=2)
    record(run, 0, 0, ("1a", 1, 10, True), ("2a", 2, 20, True))
    record(run, 1, 0, ("1b", 1, 10, True), ("2b", 2, 20, False))
    assert named(out) == ["1a", "1b"]


def test_later_attempts_count_once_the_finding_is_acknowledged(command, out):
    run = Run(out, ranks=1)
    run.finding(0, drill=False, step=2, last_clean={"attempt": 0, "step": 1, "time": 19})
    record(run, 0, 0, ("before", 2, 20, True), ("after", 3, 30, True))
    run.state(0, attempt=1)
    record(run, 0, 1, ("resumed", 1, 40, True))
    assert named(out) == ["before"]
    assert status(out)["next"].endswith("from before the finding is before.")
    command("status", out, "--acknowledge")
    assert named(out) == ["resumed"]
