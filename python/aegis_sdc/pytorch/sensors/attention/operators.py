"""The attention operators, with one name for each argument however an operator spells it."""

import dataclasses
from typing import Any, Protocol

import torch

Values = dict[str, Any]

_SPELLINGS = {
    "q": "query",
    "k": "key",
    "v": "value",
    "grad_out": "grad_out_ dout",
    "bias": "attn_mask attn_bias",
    "out": "",
    "lse": "logsumexp softmax_lse",
    "dq": "",
    "dk": "",
    "dv": "",
    "query_starts": "cum_seq_q cu_seqlens_q",
    "key_starts": "cum_seq_k cu_seqlens_k",
    "max_q": "max_seqlen_q",
    "max_k": "max_seqlen_k",
    "scale": "softmax_scale",
    "causal": "is_causal",
    "left": "window_size_left",
    "right": "window_size_right",
    "softcap": "",
    "dropout_p": "",
    "alibi_slopes": "",
    "grad_logsumexp": "",
    "seed": "philox_seed rng_state",
    "offset": "philox_offset unused",
}
_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}

#: Arguments that do not change what is computed, and the values that a replay gives them.
NEUTRAL: Values = {
    "compute_log_sumexp": True,
    "deterministic": False,
    "grad_input_mask": [True, True, True, False],
    "num_splits": 1,
    "pack_gqa": None,
    "return_debug_mask": False,
    "return_softmax": False,
    "scheduler_metadata": None,
    "sm_margin": 0,
    "zero_tensors": False,
}


class Adapter(Protocol):
    def read(self, args: tuple[Any, ...], kwargs: Values, result: Any) -> tuple[Values, Any] | str:
        """A call's values and its result, or else the name of what is not supported in it."""

    def __call__(self, values: Values) -> Any: ...


class Operator:
    def __init__(self, name: str) -> None:
        namespace, _, packet = name.partition("::")
        self._overload = getattr(getattr(torch.ops, namespace), packet).default
        arguments = self._overload._schema.arguments
        self._names = {a.name: _NAMES.get(a.name, a.name) for a in arguments}
        self._defaults = {self._names[a.name]: a.default_value for a in arguments}
        self._unknown = [n for n in self._defaults if n not in _SPELLINGS and n not in NEUTRAL]
        self._required = {a.name for a in arguments if not a.has_default_value()}

    def read(self, args: tuple[Any, ...], kwargs: Values, result: Any) -> tuple[Values, Any] | str:
        values = self._defaults | dict(zip(self._defaults, args, strict=False))
        values |= {self._names[name]: value for name, value in kwargs.items()}
        for name in self._unknown:
            if isinstance(values[name], torch.Tensor) or values[name] != self._defaults[name]:
                return str(name)
        return values, result

    def __call__(self, values: Values) -> Any:
        return self._overload(
            **{
                spelling: values.get(name, NEUTRAL.get(name))
                for spelling, name in self._names.items()
                if name in values or spelling in self._required
            }
        )


@dataclasses.dataclass(frozen=True)
class Family:
    """A forward operator and its backward one."""

    forward: str
    backward: str
    #: The names of the forward operator's first results.
    results: str
    #: Whether tensors that are not packed have heads before positions.
    heads_first: bool
    #: Whether a causal mask lines the last query up with the last key.
    align_ends: bool = False


#: By name. Those that are not operators of PyTorch's are added as they are hooked.
adapters: dict[str, Adapter] = {}


def operator(name: str) -> Adapter:
    if name not in adapters:
        adapters[name] = Operator(name)
    return adapters[name]


_SDPA = "aten::_scaled_dot_product_"
_WITH_OFFSETS = "out lse query_starts key_starts max_q max_k seed offset"

#: `torch.nn.attention.varlen` calls the last two.
PYTORCH = (
    *(
        Family(_SDPA + name, f"{_SDPA}{name}_backward", results, True, align_ends)
        for name, results, align_ends in (
            ("flash_attention_for_cpu", "out lse", False),
            ("flash_attention", _WITH_OFFSETS, True),
            ("efficient_attention", "out lse seed offset", False),
            ("cudnn_attention", _WITH_OFFSETS, False),
        )
    ),
    Family(
        "aten::_flash_attention_forward",
        "aten::_flash_attention_backward",
        "out lse seed offset",
        heads_first=False,
        align_ends=True,
    ),
    Family(
        "aten::_cudnn_attention_forward", "aten::_cudnn_attention_backward", _WITH_OFFSETS, True
    ),
)

#: By the module that defines them.
PACKAGES = {
    module: tuple(Family(f"{n}_forward", f"{n}_backward", results, False, True) for n in names)
    for module, results, names in (
        (
            "flash_attn.flash_attn_interface",
            "out lse mask seed",
            ("flash_attn::_flash_attn", "flash_attn::_flash_attn_varlen"),
        ),
        ("flash_attn_interface", "out lse", ("flash_attn_3::_flash_attn",)),
        ("flash_attn_3.flash_attn_interface", "out lse", ("flash_attn_3::_flash_attn",)),
    )
}

TRANSFORMER_ENGINE = Family(
    "transformer_engine::fused_attn_fwd",
    "transformer_engine::fused_attn_bwd",
    "out lse saved",
    heads_first=False,
)

ONLY_COUNTED = (
    "aten::_efficient_attention_backward",
    "aten::_scaled_dot_product_fused_attention_overrideable_backward",
)

BY_BACKWARD = {
    family.backward: family
    for families in (PYTORCH, (TRANSFORMER_ENGINE,), *PACKAGES.values())
    for family in families
}
