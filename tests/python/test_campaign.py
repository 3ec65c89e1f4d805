"""The campaign runs from end to end, on one small model and with no download."""

import importlib
import json
from pathlib import Path

import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.campaign.{name}")


@pytest.fixture
def campaign(load, tmp_path, device):
    main = load("__main__").main
    common = ["--out", str(tmp_path), "--device", device, "--models", "llama-64"]
    return lambda line: main([*common, *line.split()])


def test_every_part_gives_its_figures(campaign, tmp_path):
    def rows(part):
        return json.loads((tmp_path / f"{part}-llama-64.json").read_text())["rows"]

    drills = "--sites matmul:wgrad saved other:backward --timings once --per-site 2 --patience 4"
    rest = "--places 2 --batches 1 --train 0 --runs 1 --rates 0.5 --budget full --settle 0"
    soak = "--precisions fp32 --blocks 1 --run-seconds 0"
    assert campaign(f"{drills} {rest} --verified 2 {soak}") == 0

    assert sorted((row["site"], row["fired"], row["sensor"]) for row in rows("drills")) == [
        *[("matmul:wgrad", True, "matmul")] * 2,
        *[("other:backward", True, "none")] * 2,
        *[("saved", True, "recompute")] * 2,
    ]
    for row in rows("sizes"):
        assert 50 * max(row["least"]["row, fp32"]) < max(row["least"]["row, bf16"])
        assert row["confirmed"] == row["flagged"] == row["faults"] == 2
        assert max(row["least"]["ours"]) <= 0.004
    assert [row["confirmed"] for row in rows("latency")] == [True]
    assert len(rows("loss")) > 1
    assert {plot.stem for plot in tmp_path.glob("*.svg")} == {"drills", "sizes", "loss", "latency"}
    assert "## Soak" in (tmp_path / "summary.md").read_text()


def test_a_soak_resumes_after_a_kill_and_fails_on_an_alarm(campaign, tmp_path):
    ledger = tmp_path / "soak.jsonl"
    assert campaign("--parts soak --blocks 1 --run-seconds 0") == 0
    first = json.loads(ledger.read_text())
    ledger.write_text(json.dumps(first | {"alarms": 1}) + '\n{"model": "cut o')
    assert campaign(f"--parts soak --blocks {first['blocks'] + 1} --run-seconds 0") == 1
    assert json.loads(ledger.read_text().splitlines()[-1])["seed"] == first["seed"] + 1


def test_the_tensor_core_is_modelled_on_any_device(campaign, tmp_path):
    assert campaign("--parts sizes --hopper-model --places 2 --batches 1 --train 0") == 0
    rows = json.loads((tmp_path / "sizes-llama-64-hopper.json").read_text())["rows"]
    for row in rows:
        missed = row["missed_patterns"]
        assert (row["flagged"], missed["cancelling pair"], missed["swapped rows"]) == (2, 0, 0)


def test_a_missed_drill_comes_with_the_size_of_its_error(load):
    training = load("training").Training(load("training").Recipe("llama-64", "fp32"), "cpu")
    training.remember()

    def drill(value):
        # It hits the gradient of a sequence's first query, which is zero but for round-off.
        case = load("cases").Case("matmul:dgrad", value, "element", "once", seed=618553417)
        return load("drills").drill(training, case, patience=0)

    assert drill("bit:22")["missed_error"]["largest"] < 1e-6
    small = pytest.approx(1e-5, rel=0.01)
    assert drill("add:1e-5")["missed_error"] == {"elements": 1, "largest": small, "norm": small}
    caught = drill("add:0.004")
    assert (caught["confirmed"], caught["missed_error"]) == (True, None)


def test_every_preset_is_a_valid_command_line(load):
    presets, parse = load("presets"), load("__main__").parse
    assert presets.QUICK.keys() == presets.THOROUGH.keys()
    for part, lines in (*presets.QUICK.items(), *presets.THOROUGH.items()):
        assert all(parse(line.split()).models or part == "soak" for line in lines)
