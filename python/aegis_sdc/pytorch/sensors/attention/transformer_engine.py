"""Transformer Engine's fused attention, which calls cuDNN without PyTorch's operators.

Its two Python functions are hooked, since they name their arguments and the kernels do not.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from aegis_sdc.pytorch.engine_version import unknown_version
from aegis_sdc.pytorch.sensors.attention.operators import Values

MODULE = "transformer_engine.pytorch.cpp_extensions.fused_attn"

#: Arguments that are read here, or that do not change what is computed.
_UNDERSTOOD = frozenset(
    """q k v o d_o aux_ctx_tensors cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded
    cu_seqlens_kv_padded attn_scale dropout qkv_layout o_format do_format dqkv_layout attn_bias_type
    attn_mask_type window_size bottom_right_diagonal is_training max_seqlen_q max_seqlen_kv
    fake_dtype dqkv_dtype fused_attention_backend fast_zero_fill rng_gen return_max_logit cuda_graph
    deterministic""".split()  # noqa: SIM905
)
_FORMATS = ("sbhd", "bshd", "thd")
_TYPE_NAMES = {torch.float16: "kFloat16", torch.bfloat16: "kBFloat16"}


def _format_of(layout: str) -> str | None:
    """Such as "sbhd" for "sbhd_sb2hd". None if Q, K and V differ in it."""
    first, *rest = layout.replace("3", "").replace("2", "").split("_")
    return first if first in _FORMATS and all(other == first for other in rest) else None


def _same(x: torch.Tensor | None, y: torch.Tensor) -> bool:
    return x is None or x.data_ptr() == y.data_ptr()


class Function:
    """One of the two functions, with the interface of an `Operator`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._unknown = [name for name in parameters if name not in _UNDERSTOOD]
        self._is_backward = "d_o" in parameters

    def _obstacle(self, given: Values) -> str | None:
        if unknown_version():
            return "version"
        for name in self._unknown:
            if isinstance(given[name], torch.Tensor) or given[name] != self._defaults[name]:
                return name
        form = _format_of(given["qkv_layout"])
        others = (given.get(name, str(form)) for name in ("o_format", "do_format", "dqkv_layout"))
        if form is None or any(_format_of(other) != form for other in others):
            return "layout"
        if type(given["q"]) is not torch.Tensor or given["q"].dtype not in _TYPE_NAMES:
            return "FP8 attention"
        if given["attn_bias_type"] != "no_bias":
            return "attention bias"
        if form != "thd":
            mask, positions = given["attn_mask_type"], form.index("s")
            square = given["q"].shape[positions] == given["k"].shape[positions]
            aligns_ends = "bottom_right" in mask or given.get("bottom_right_diagonal")
            if "causal" in mask and aligns_ends and not square:
                return "mask that is aligned to the last key"
            return "padding mask" if "padding" in mask else None
        gaps = (
            not _same(given[f"cu_seqlens_{side}_padded"], given[f"cu_seqlens_{side}"])
            for side in ("q", "kv")
        )
        return "padding between sequences" if any(gaps) else None

    def read(self, args: tuple[Any, ...], kwargs: Values, result: Any) -> tuple[Values, Any] | str:
        given = self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
        if (obstacle := self._obstacle(given)) is not None:
            return f"Transformer Engine's {obstacle}"
        form = _format_of(given["qkv_layout"])
        packed, mask = form == "thd", given["attn_mask_type"]

        def batch_first(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.transpose(0, 1) if form == "sbhd" else tensor

        lse = (given["aux_ctx_tensors"] if self._is_backward else result[1])[0]
        if lse.dim() != (3 if packed else 4):
            return "Transformer Engine's layout of the log-sum-exp"
        lse = lse[..., 0].mT if packed else lse
        values = {name: batch_first(given[name]) for name in "qkv"} | {
            "scale": given["attn_scale"],
            "dropout_p": given["dropout"],
            "causal": "causal" in mask,
            "left": given["window_size"][0],
            "right": given["window_size"][1],
            "query_starts": given["cu_seqlens_q"] if packed else None,
            "key_starts": given["cu_seqlens_kv"] if packed else None,
        }
        if not self._is_backward:
            return values, (batch_first(result[0]), lse)
        values |= {
            "out": batch_first(given["o"]),
            "grad_out": batch_first(given["d_o"]),
            "lse": lse,
        }
        return values, [batch_first(gradient) for gradient in result[:3]]

    def __call__(self, values: Values) -> Any:
        """For replays, on contiguous copies with the batch first."""
        q, k, v = (values[name].contiguous() for name in "qkv")
        packed = q.dim() == 3
        form = "thd" if packed else "bshd"
        if packed:
            starts = values["query_starts"], values["key_starts"]
            mask = "padding_causal" if values["causal"] else "padding"
        else:
            offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
            starts = offsets * q.shape[1], offsets * k.shape[1]
            mask = "causal" if values["causal"] else "no_mask"
        names = inspect.unwrap(self._function).__globals__
        given = {
            "is_training": True,
            "max_seqlen_q": values["max_q"],
            "max_seqlen_kv": values["max_k"],
            "cu_seqlens_q": starts[0],
            "cu_seqlens_kv": starts[1],
            "cu_seqlens_q_padded": starts[0] if packed else None,
            "cu_seqlens_kv_padded": starts[1] if packed else None,
            "q": q,
            "k": k,
            "v": v,
            "fake_dtype": q.dtype,
            "dqkv_dtype": getattr(names["tex"].DType, _TYPE_NAMES[q.dtype]),
            "fused_attention_backend": names["FusedAttnBackend"]["F16_arbitrary_seqlen"],
            "attn_scale": values["scale"],
            "attn_mask_type": mask,
            "window_size": (values["left"], values["right"]),
            # The kernel advances its generator even without dropout.
            "rng_gen": torch.Generator(q.device),
            **dict.fromkeys(("qkv_layout", "dqkv_layout"), f"{form}_{form}_{form}"),
            **dict.fromkeys(("o_format", "do_format"), form),
        }
        if self._is_backward:
            given |= {"o": values["out"], "d_o": values["grad_out"].contiguous()}
            given["aux_ctx_tensors"] = values["saved"]
        result = self._function(**{name: given[name] for name in self._defaults if name in given})
        if self._is_backward:
            return result
        lse = result[1][0]
        return result[0], lse[..., 0].mT if packed else lse, result[1]
