import gc
import json
import os
import shutil
import struct
import time

import pytest
import torch

from aegis_sdc.cli.replay import replay
from support import watching


def bundle_of(out, work, inject="site=matmul,step=0,value=add:300"):
    with watching(out, inject=inject) as guard:
        work()
    return out / guard.findings[0]["evidence"]


def matrices(*shapes, dtype=torch.float32, device="cpu"):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


@pytest.fixture
def bundle(out, device):
    a, b = matrices((200, 96), (96, 260), device=device)
    return bundle_of(out, lambda: a @ b)


@pytest.fixture
def run(capsys):
    def call(bundle, **options):
        capsys.readouterr()
        code = replay(bundle, **{"runs": 6, "as_json": True, **options})
        printed = capsys.readouterr().out
        return code, json.loads(printed) if options.get("as_json", True) else printed

    return call


def edit_case(bundle, change):
    case = json.loads((bundle / "case.json").read_text())
    change(case)
    (bundle / "case.json").write_text(json.dumps(case))


def edit_header(bundle, change):
    data = (bundle / "tensors.safetensors").read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    (bundle / "tensors.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


def test_a_copied_bundle_replays_from_the_command_line(bundle, out, command, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "sent to the vendor")
    shutil.rmtree(out)
    done = command("replay", copy, "--runs", 3)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed" in done.stdout.splitlines()[0]
    assert "verdict corruption" in done.stdout


def test_the_saved_fault_is_shown_in_bits(bundle, run):
    _, report = run(bundle)
    [shown], [found] = report["saved"]["elements"], report["finding"]["elements"]
    assert (shown["row"], shown["col"]) == (found["row"], found["col"])
    for bits, value in (
        (shown["observed"], found["observed"]),
        (shown["expected"], found["replay"]),
    ):
        assert struct.unpack(">f", bytes.fromhex(bits[2:]))[0] == value


FORMS = {
    "transposed": lambda m: (lambda a, b: a.T @ b.T)(*m((300, 150), (140, 300))),
    "bias": lambda m: torch.addmm(*m((140,), (150, 64), (64, 140))),
    "in place": lambda m: (lambda c, a, b: c.addmm_(a, b, alpha=0.5, beta=2))(
        *m((150, 140), (150, 64), (64, 140))
    ),
    "heads": lambda m: (lambda a, b: torch.bmm(a.transpose(0, 1), b))(*m((40, 3, 32), (3, 32, 50))),
    "expanded": lambda m: (lambda a, b: a.expand(150, 64) @ b)(*m((1, 64), (64, 140))),
    "overlapping": lambda m: (lambda a, b: a.unfold(0, 64, 2) @ b)(*m((400,), (64, 140))),
    "misaligned vector": lambda m: (lambda a, b: a[:, 1:] @ b)(*m((1, 65), (64, 300))),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_device_passes_and_a_broken_one_fails(out, run, device, form, dtype):
    saved = bundle_of(out, lambda: FORMS[form](lambda *s: matrices(*s, dtype=dtype, device=device)))
    code, report = run(saved, runs=3)
    assert (code, report["wrong_runs"]) == (0, 0), report["reason"]
    assert len({series["exponent"] for series in report["series"]}) >= 5
    code, report = run(saved, runs=3, inject="site=store,always,value=nan")
    assert (code, report["wrong_runs"]) == (1, report["runs"])


def test_the_rate_of_a_one_bit_fault_is_exact(bundle, run):
    code, report = run(bundle, runs=40, inject="site=store,rate=0.1,value=bit:0")
    assert code == 1
    assert 0 < report["wrong_runs"] == report["injected"]
    assert {element["xor"] for element in report["elements"]} == {"0x00000001"}


def test_a_fault_at_one_scale_shows_at_that_scale(bundle, run):
    code, report = run(bundle, inject="site=store,value=sign,range=1e12:inf")
    assert code == 1
    assert {series["exponent"] for series in report["series"] if series["wrong_runs"]} == {40}


def test_small_errors_in_every_run_are_no_pass(bundle, run):
    code, report = run(bundle, inject="site=store,rate=1,value=bit:0")
    assert (code, report["result"]) == (2, "incomplete")


def test_the_core_is_named_and_the_thread_gets_its_cores_back(bundle, run):
    cores = sorted(os.sched_getaffinity(0))
    _, report = run(bundle, device="cpu", inject="site=store,step=1,value=nan")
    assert report["cores"] == {str(cores[1 % len(cores)]): 1}
    assert report["cores_reached"] == len(cores)
    assert sorted(os.sched_getaffinity(0)) == cores


def test_a_missing_gpu_is_no_pass(bundle, run):
    code, report = run(bundle, device="cuda:99")
    assert (code, report["result"]) == (2, "skipped")
    assert report["saved"]["wrong_elements"] == 1


def test_a_sensor_without_a_replay_shows_its_finding_as_plain_text(bundle, run):
    edit_case(bundle, lambda case: case["finding"].update(sensor="replica", layer="a\n\x1b[2Jb"))
    code, text = run(bundle, as_json=False)
    assert code == 2
    assert "sensor replica" in text
    assert "layer a??[2Jb" in text


def _flip_last_byte(bundle):
    data = bytearray((bundle / "tensors.safetensors").read_bytes())
    data[-1] ^= 1
    (bundle / "tensors.safetensors").write_bytes(data)


def _replace(name, make):
    def damage(bundle):
        (bundle / name).rename(bundle.parent / "outside")
        make(bundle / name)

    return damage


def _call(name, **members):
    return lambda bundle: edit_case(bundle, lambda case: case["call"][name].update(members))


def _tensor_a(**members):
    return lambda bundle: edit_header(bundle, lambda header: header["a"].update(members))


TENSORS = "tensors.safetensors"
#: The damage, the message, and whether the finding can still be read.
DAMAGE = {
    "no case": (lambda b: (b / "case.json").unlink(), "cannot read case.json", False),
    "cut case": (lambda b: os.truncate(b / "case.json", 99), "truncated", False),
    "huge case": (lambda b: os.truncate(b / "case.json", 1 << 32), "too large", False),
    "deep case": (lambda b: (b / "case.json").write_text("[" * 500_000), "intricate", False),
    "newer": (lambda b: edit_case(b, lambda case: case.update(format=2)), "newer", True),
    "no call": (lambda b: edit_case(b, lambda case: case.pop("call")), "damaged", True),
    "no tensors": (lambda b: (b / TENSORS).unlink(), "cannot read", True),
    "empty tensors": (lambda b: os.truncate(b / TENSORS, 0), "truncated", True),
    "cut tensors": (lambda b: os.truncate(b / TENSORS, 5000), "truncated", True),
    "long tensors": (lambda b: os.truncate(b / TENSORS, 1 << 32), "damaged", True),
    "changed value": (_flip_last_byte, "values have changed", True),
    "huge header": (lambda b: (b / TENSORS).write_bytes(b"\xff" * 64), "too large", True),
    "huge tensor": (_tensor_a(shape=[1 << 40, 1 << 40]), "too large", True),
    "negative offset": (_tensor_a(data_offsets=[-8, 8]), "cannot be -8", True),
    "unknown type": (_tensor_a(dtype="pickle"), "unknown type", True),
    "huge call": (_call("a", shape=[1 << 62, 96]), "too large", True),
    "huge stride": (_call("a", strides=[1 << 62, 1]), "too large", True),
    "negative stride": (_call("a", strides=[-96, 1]), "cannot be -96", True),
    "misfit call": (_call("b", shape=[95, 260]), "do not make a matmul", True),
    "link": (_replace(TENSORS, lambda path: path.symlink_to("../outside")), "link", True),
    "pipe": (_replace("case.json", os.mkfifo), "special file", False),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_bundle_is_refused_quickly_and_still_shown(bundle, run, name):
    damage, message, readable = DAMAGE[name]
    damage(bundle)
    # One collection of all that a worker has imported can take the whole second.
    gc.disable()
    try:
        start = time.process_time()
        code, text = run(bundle, as_json=False)
        assert time.process_time() - start < 1
    finally:
        gc.enable()
    assert code == 2
    assert message in text.splitlines()[0]
    assert ("verdict corruption" in text) == readable


def test_a_call_too_large_to_run_is_replayed_in_a_smaller_shape(bundle, run):
    _call("a", strides=[1 << 30, 1])(bundle)
    code, report = run(bundle)
    assert code == 0
    assert {series["shape"] for series in report["series"]} == {"spread"}


def test_no_value_in_the_case_can_crash_the_command(bundle, run):
    def paths(node, path=()):
        members = node.items() if isinstance(node, dict) else enumerate(node)
        for key, value in members:
            yield (*path, key)
            if isinstance(value, dict | list) and key not in ("elements", "sums", "replay_sums"):
                yield from paths(value, (*path, key))

    original = (bundle / "case.json").read_text()
    for *parents, last in paths(json.loads(original)):
        for value in (None, "x", [], -1, 1e300):
            node = case = json.loads(original)
            for key in parents:
                node = node[key]
            node[last] = value
            (bundle / "case.json").write_text(json.dumps(case))
            assert run(bundle, device="cuda:99", as_json=False)[0] == 2


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"inject": "site=saved,step=1"}])
def test_wrong_options_are_usage_errors(bundle, options):
    assert replay(bundle, **options) == 64
    assert replay(bundle / "case.json") == 64
