"""A wrong result on one rank ends every rank, with nothing but `protect()`."""

import json
import os
import socket
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aegis_sdc
from aegis_sdc import _native
from aegis_sdc.pytorch.sensors.ranks import rendezvous
from ranks_support import mlp, summary, train, verdicts


def endless(me, inject, style):
    if style == "protect first":
        aegis_sdc.protect(os.path.join(me.folder, "run"), budget="full", inject=inject)
        me.init()
    else:
        guard = me.protect(on_sdc="stop", inject=inject)
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())

    def stall(step):
        """Like a collective whose peer has gone, on a back end that does not notice."""
        if style == "stalled" and step == 3 and me.rank != 1:
            threading.Event().wait()

    if style != "with":
        train(me, model, optimizer, range(10**9), stall)
    try:
        with guard:
            train(me, model, optimizer, range(10**9))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("style", "site", "step"),
    [("protect first", "matmul", 0), ("with", "weight", 3), ("stalled", "matmul", 3)],
)
def test_every_rank_ends_with_17_and_one_is_named(jobs, tmp_path, style, site, step):
    inject = f"site={site},step={step},rank=1,value=add:1"
    outcome = jobs.run(endless, 3, tmp_path, may_fail=True, inject=inject, style=style)
    assert outcome.codes == [17] * 3
    report = json.loads(_native.read_report(outcome.out))
    found = [(each["verdict"], each["rank"], each["step"]) for each in report["findings"]]
    assert found == [("corruption", 1, step)]
    assert [process["state"] for process in report["processes"]] == ["finished"] * 3


def one_rank_dies(me):
    guard = me.protect(on_sdc="stop")
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    train(me, model, optimizer, range(4))
    dist.barrier()
    if me.rank == 0:
        os._exit(9)
    train(me, model.module, optimizer, range(4, 8))
    return summary(guard)


def test_a_dead_rank_neither_stops_nor_holds_the_others(jobs, tmp_path):
    outcome = jobs.run(one_rank_dies, 3, tmp_path, may_fail=True)
    assert outcome.codes == [9, 0, 0]
    assert [result["findings"] for result in outcome.results[1:]] == [[], []]


def wrong_password(me):
    guard = me.protect(on_sdc="stop")
    store = dist.distributed_c10d._get_default_store()
    host, port, *_ = store.get(f"aegis-sdc/0/{me.rank}").decode().split()
    with socket.create_connection((host, int(port))) as caller:
        assert len(caller.recv(8)) == 8
        # After a login, these zeros would be an order to stop.
        caller.sendall(bytes(64))
        hung_up = caller.recv(1) == b""
    model = DistributedDataParallel(mlp())
    train(me, model, torch.optim.Adam(model.parameters()), range(3))
    return {"host": host, "hung_up": hung_up} | summary(guard)


def test_a_caller_without_the_password_is_not_heard(jobs, tmp_path):
    outcome = jobs.run(wrong_password, 2, tmp_path)
    assert verdicts(outcome) == []
    for result in outcome.results:
        assert (result["host"], result["hung_up"]) == ("127.0.0.1", True)
        assert result["coverage"]["replica"]["checked"] == 3 * 4


@pytest.mark.parametrize(
    ("variables", "one_node"),
    [
        ({"LOCAL_WORLD_SIZE": "4"}, True),
        ({"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "4"}, False),
        (
            {"LOCAL_WORLD_SIZE": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "4"},
            False,
        ),
    ],
)
def test_a_job_on_one_node_listens_on_loopback(monkeypatch, variables, one_node):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(rendezvous, "_address_towards_store", lambda: "outside")
    assert rendezvous._own_address(4) == ("127.0.0.1" if one_node else "outside")


def bad_address(me):
    os.environ["AEGIS_SDC_ADDRESS"] = "not an address"
    guard = me.protect(gate=True)
    model = DistributedDataParallel(mlp())
    train(me, model, torch.optim.Adam(model.parameters()), range(3))
    return summary(guard)


def test_a_rank_that_cannot_listen_warns_once_and_goes_on(jobs, tmp_path):
    for result in jobs.run(bad_address, 2, tmp_path).results:
        (warning,) = result["warnings"]
        assert "not a numeric address" in warning
        assert result["coverage"]["matmul"]["checked"] > 0
