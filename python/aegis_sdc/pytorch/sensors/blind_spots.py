"""Counts work that no sensor can check, so that the report states it."""

import functools
import re
from typing import Any

import torch

from aegis_sdc.pytorch import runtime
from aegis_sdc.pytorch.interception import Kernel, hidden_from_compiler, intercept
from aegis_sdc.pytorch.patching import wrap_on_import
from aegis_sdc.pytorch.session import Session

_OPERATORS = {
    "convolution": ("convolution", "convolution_backward"),
    "recurrent layer": ("_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer"),
    "matmul on quantized weights": ("_weight_int8pack_mm", "_weight_int4pack_mm"),
    "sparse matmul": ("_cslt_sparse_mm", "_sparse_semi_structured_mm"),
    "aten::_scaled_addmm is not supported": (
        "_scaled_addmm",
        "_scaled_addmm_",
        "_scaled_addmm.out",
    ),
}
_FLEX = "flex_attention"
#: A launch, in the Python that Inductor writes to run a graph. Its name says what was fused in.
_LAUNCH = re.compile(r"^ +(?:\w+ = )?([\w.]+?)(\.run)?\(", re.MULTILINE)
_DEFINITION = re.compile(r"^(\w+) = async_compile\.(\w+)\(", re.MULTILINE)
_ONEDNN = ("torch.ops.mkldnn.", "torch.ops.mkl.", "torch.ops.onednn.")


def _reason_for_kernel(name: str, compiler: str, source: str) -> str | None:
    """None for what Inductor generates from element-wise work and reductions."""
    if name.startswith(("triton_poi_", "triton_red_", "triton_per_", "triton_for_", "triton_spl_")):
        return None
    if compiler.startswith("cpp") and "micro_gemm" not in source:
        return None
    if _FLEX in name or "flex_decoding" in name:
        return _FLEX
    if compiler == "triton" and not name.startswith("triton_tem_"):
        return "Triton kernel"
    return "matmul template of Inductor"


def unseen_in(source: str) -> tuple[str, ...]:
    """A reason for each launch of a compiled graph that hides a matmul or attention from us."""
    if "CppWrapperCodeCache" in source:
        return ("graph compiled with cpp_wrapper",)
    definitions = list(_DEFINITION.finditer(source))
    ends = [definition.start() for definition in definitions[1:]] + [len(source)]
    reasons = {
        match[1]: _reason_for_kernel(match[1], match[2], source[match.end() : end])
        for match, end in zip(definitions, ends, strict=False)
    }
    launched = (launch[1] for launch in _LAUNCH.finditer(source))
    found = (
        "oneDNN fusion of Inductor" if name.startswith(_ONEDNN) else reasons.get(name)
        for name in launched
    )
    return tuple(reason for reason in found if reason is not None)


def _count(session: Session, reason: str) -> None:
    sensor = session.sensors["attention"].hook if reason == _FLEX else session.sensors["matmul"]
    sensor.count_unchecked(reason)


def _counting(reason: str, original: Kernel) -> Kernel:
    # These do not start a session, since data loaders run them too.
    @hidden_from_compiler
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (session := runtime.active) is not None:
            _count(session, reason)
        return original(*args, **kwargs)

    return kernel


def _counting_launches(run: Kernel) -> Kernel:
    def launch(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not kwargs.get("warmup"):  # noqa: SIM102
            if (session := runtime.active) is not None:
                _count(session, "Triton kernel")
        return run(*args, **kwargs)

    return hidden_from_compiler(launch)


def _counting_graphs(call: Kernel) -> Kernel:
    def run(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if (reasons := vars(graph).get("_aegis_unseen")) is None:
            source = getattr(graph, "source_code", None)
            reasons = graph._aegis_unseen = unseen_in(source) if isinstance(source, str) else ()
        if reasons and (session := runtime.current()) is not None:
            for reason in reasons:
                _count(session, reason)
        return call(graph, *args, **kwargs)

    return run


def attach(_: Session) -> None:
    """It counts through the other sensors."""


def install() -> None:
    for reason, names in _OPERATORS.items():
        for name in names:
            intercept(f"aten::{name}", functools.partial(_counting, reason), shared=True)
    wrap_on_import("triton.runtime.jit", "JITFunction.run", _counting_launches)
    wrap_on_import("torch._inductor.output_code", "CompiledFxGraph.__call__", _counting_graphs)
