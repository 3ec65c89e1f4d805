"""Every form of FP8, grouped and mixed-type matmul on Hopper's own kernels, also in CUDA graphs."""

import pytest
import torch

import product_forms
import product_training
from product_support import E4M3, assert_caught, assert_quiet, captured, observe
from support import same_bits, same_state, verdicts, watching

FORMS = product_forms.on("cuda")
IN_GRAPHS = ("grouped rows", "grouped depth", "row scales v1", "right scales v2", "addmm in place")

pytestmark = pytest.mark.usefixtures("hopper")


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other GPUs have other kernels, and other formats of scales")


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_quiet_and_a_fault_in_it_is_confirmed(out, name):
    op, call = FORMS[name]
    assert_quiet(observe(out / "quiet", call))
    seen = observe(out, call, "site=matmul,step=0,value=add:100")
    assert_caught(seen, op)
    assert seen["findings"][0]["wrong_elements"] == 1


@pytest.mark.parametrize("name", ["grouped rows", "grouped depth", "right scales v2"])
def test_a_permanent_fault_is_reproducible(out, name):
    op, call = FORMS[name]
    assert_caught(observe(out, call, "site=matmul,always,value=add:100"), op, "reproducible")


@pytest.mark.parametrize("name", IN_GRAPHS)
def test_every_replay_of_a_graph_is_checked_and_keeps_its_bits(out, name):
    call = FORMS[name][1]
    with watching(out) as guard:
        graph, result = captured(call, guard)
        for _ in range(5):
            torch.manual_seed(1)
            graph.replay()
    torch.manual_seed(1)
    assert same_bits(result, call())
    report = guard.report()
    assert (report["coverage"]["matmul"]["checked"], report["dismissed"]) == (3 + 5, 0)
    assert verdicts(guard) == []


@pytest.mark.parametrize("name", IN_GRAPHS)
def test_a_fault_in_a_graph_has_the_step_of_its_replay(out, name):
    op, call = FORMS[name]
    with watching(out, inject="site=matmul,step=6,value=add:100") as guard:
        graph, _ = captured(call, guard)
        for _ in range(5):
            graph.replay()
            guard.step()
    assert verdicts(guard) == [("corruption", 6)]
    assert (guard.findings[0]["op"], guard.findings[0]["replayed"]) == (op, True)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("depth", [4096, 65536])
def test_the_short_accumulator_of_fp8_is_no_fault(out, depth, fast):
    one = torch.ones((), device="cuda")

    def multiply(draw):
        a, b = draw(2, 1024, depth, device="cuda").to(E4M3)
        return torch._scaled_mm(a, b.mT, one, one, None, None, torch.float32, fast)

    assert_quiet(observe(out / "both signs", lambda: multiply(torch.randn)))
    assert observe(out, lambda: multiply(torch.rand))["findings"] == []


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_fp8_and_experts_train_unchanged_and_show_a_fault(out, mode):
    def train():
        torch.compiler.reset()
        compiled = torch.compile(product_training.loss, mode=mode, fullgraph=True)
        return product_training.train("cuda", compiled)

    expected = train()
    with watching(out / "quiet") as guard:
        assert same_state(expected, train())
    # Two products forward, two weight gradients and one input gradient.
    assert guard.report()["coverage"]["matmul"]["checked"] == 5 * product_training.STEPS
    assert verdicts(guard) == []
    with watching(out, inject="site=matmul,step=5,value=add:100") as guard:
        train()
    assert verdicts(guard) == [("corruption", 5)]


def test_a_triton_kernel_is_counted(out):
    from triton_support import store_one

    x = torch.zeros(1, device="cuda")
    with watching(out) as guard:
        store_one[1,](x)
    assert x.item() == 1
    assert guard.report()["coverage"]["matmul"]["unchecked"] == {"Triton kernel": 1}


def test_a_graph_checks_some_of_its_replays_under_a_budget(out):
    a, one = torch.randn(4096, 4096, device="cuda").to(E4M3), torch.ones(()).cuda()
    with watching(out, budget="2%") as guard:
        graph, _ = captured(lambda: torch._scaled_mm(a, a.mT, one, one, out_dtype=torch.bfloat16))
        for _ in range(1000):
            graph.replay()
            guard.step()
    coverage = guard.report()["coverage"]["matmul"]
    assert coverage["seen"] == 3 + 1000
    assert 3 < coverage["checked"] < 1000
