import json
import os
import signal
import subprocess

import pytest
import torch

from aegis_sdc.cli.preflight import preflight


@pytest.fixture
def run(capsys, device):
    # The memory test would take what earlier tests have left cached for another program's.
    torch.cuda.empty_cache()

    def call(test, **options):
        name = "cpu" if device == "cpu" else "cuda:0"
        code = preflight(name, test, **{"memory": "4M", "seconds": 0, "as_json": True, **options})
        [tested] = json.loads(capsys.readouterr().out)["devices"]
        return code, tested["tests"][test] | {"injected": tested.get("injected")}

    return call


def test_healthy_memory_passes(run):
    code, test = run("memory")
    assert (code, test["result"], test["bytes"], test["errors"]) == (0, "passed", 4 << 20, [])


@pytest.mark.parametrize("kind", ["flip", "stuck0", "stuck1"])
@pytest.mark.parametrize(("offset", "bit"), [(0, 0), (2 << 20, 31), ((4 << 20) - 8, 63)])
def test_a_bad_bit_is_located(run, kind, offset, bit):
    code, test = run("memory", inject_memory=f"{kind}:{offset}:{bit}")
    assert code == 1
    assert {(error["offset"], *error["bits"]) for error in test["errors"]} == {(offset, bit)}
    for error in test["errors"]:
        assert int(error["expected"], 16) ^ int(error["observed"], 16) == 1 << bit
    assert (test["wrong_reads"] == 1) == (kind == "flip")


def test_two_addresses_of_one_cell_show_in_the_address_patterns_alone(run):
    code, test = run("memory", inject_memory="alias:4096:69632")
    assert code == 1
    first = test["errors"][0]
    assert (first["pattern"], first["offset"], first["bits"]) == ("address", 4096, [16])


def test_a_drill_that_cannot_fire_is_no_pass(run):
    code, test = run("memory", inject_memory=f"flip:{4 << 20}:0")
    assert (code, test["result"]) == (2, "incomplete")
    code, test = run("compute", inject="site=matmul,step=1000000")
    assert (code, test["reason"]) == (2, "the drill never fired")


def test_healthy_arithmetic_passes_in_every_precision_on_every_core(run, device):
    code, test = run("compute")
    assert (code, test["wrong_runs"]) == (0, 0), test["reason"]
    assert {series["precision"] for series in test["series"]} >= {"bf16", "fp16", "fp32", "fp64"}
    assert all(series["runs"] >= 3 for series in test["series"])
    assert device != "cpu" or test["cores_reached"] == len(os.sched_getaffinity(0))


def test_one_wrong_run_is_found(run):
    code, test = run("compute", inject="site=store,step=1,value=bit:16")
    assert (code, test["wrong_runs"], test["injected"]) == (1, 1, 1)
    assert [element["xor"] for element in test["elements"]] == ["0x0001"]


def test_a_permanent_fault_in_the_last_bit_shows_on_exact_operands(run):
    code, test = run("compute", inject="site=store,always,value=bit:0,range=1e9:inf")
    assert code == 1
    failed = {(s["precision"], s["exponent"]) for s in test["series"] if s["wrong_runs"]}
    assert failed >= {("fp32", 40), ("fp64", 40)}
    assert {exponent for _, exponent in failed} == {40}


def test_without_a_gpu_it_is_skipped(command):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = command("preflight", "--device", "cuda", "--memory", "4M", env=hidden)
    assert done.returncode == 2
    assert done.stdout.startswith("aegis-sdc: preflight SKIPPED")
    assert "passed" not in done.stdout


def test_one_skipped_test_keeps_the_whole_from_passing(capsys):
    assert preflight("cpu", "memory,l1", "4M") == 2
    assert capsys.readouterr().out.startswith("aegis-sdc: preflight INCOMPLETE")


def test_a_signal_ends_it_with_a_report(command):
    line = command.line("preflight", "--device", "cpu", "--memory", "4M", "--json")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        assert any("compute" in progress for progress in child.stderr)
        child.send_signal(signal.SIGTERM)
        [tested] = json.loads(child.communicate()[0])["devices"]
    assert child.returncode == 2
    assert tested["tests"]["memory"]["result"] == "passed"
    assert tested["tests"]["compute"]["reason"] == "interrupted"


@pytest.mark.parametrize(
    "options",
    [
        {"device": "gpu"},
        {"tests": "memory,disk"},
        {"tests": "ecc"},
        {"memory": "lots"},
        {"memory": "0%"},
        {"memory": "1K"},
        {"seconds": float("nan")},
        {"inject": "site=saved,always"},
        {"inject_memory": "flip:3:0"},
        {"inject_memory": "flip:8:64"},
    ],
)
def test_wrong_options_are_usage_errors(options, capsys):
    assert preflight(**{"device": "cpu", "memory": "4M", **options}) == 64
    assert "error" in capsys.readouterr().err
