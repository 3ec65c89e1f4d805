"""Transformer Engine's entry points on the CPU, with the signatures and layouts of release 2.18.

`write_package` puts them where the real ones live, so that they are hooked as they are imported.
"""

import enum
import types

import torch

from attention_stand_ins import _compute
from product_stand_ins import spread

DType = enum.IntEnum("DType", "kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2", start=4)
_FP8 = {DType.kFloat8E4M3: torch.float8_e4m3fn, DType.kFloat8E5M2: torch.float8_e5m2}
FusedAttnBackend = {"F16_arbitrary_seqlen": 1}


class Float8TensorStorage:
    def __init__(self, *, data, fp8_scale_inv, fp8_dtype, data_transpose=None):
        self._data, self._scale_inv, self._fp8_dtype = data, fp8_scale_inv, fp8_dtype
        self._transpose, self._transpose_invalid = data_transpose, data_transpose is None

    def lines(self, turned):
        data = self._transpose if turned else self._data.flatten(0, -2)
        return data.view(_FP8[self._fp8_dtype]).float() * self._scale_inv


class Float8BlockwiseQTensorStorage:
    def __init__(
        self, rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv, fp8_dtype,
        quantizer, is_2D_scaled,
    ):  # fmt: skip
        self._rowwise_data, self._rowwise_scale_inv = rowwise_data, rowwise_scale_inv
        self._columnwise_data, self._columnwise_scale_inv = columnwise_data, columnwise_scale_inv
        self._fp8_dtype, self._is_2D_scaled = fp8_dtype, is_2D_scaled

    def lines(self, turned):
        data = self._columnwise_data if turned else self._rowwise_data
        scales = self._columnwise_scale_inv if turned else self._rowwise_scale_inv
        factors = spread(scales, 5 if self._is_2D_scaled else 4, *data.shape)
        return data.view(_FP8[self._fp8_dtype]).float() * factors


class MXFP8TensorStorage:
    def __init__(self, values):
        self.lines = lambda turned: _lines(values, turned)


def _lines(tensor, turned):
    if not isinstance(tensor, torch.Tensor):
        return tensor.lines(turned)
    matrix = tensor.flatten(0, -2).float()
    return matrix.mT if turned else matrix


def _gemm(a, transa, b, transb, bias, grad):
    product = _lines(b, transb) @ _lines(a, not transa).mT
    return product if grad or bias is None or bias.numel() == 0 else product + bias


def generic_gemm(
    a, transa, b, transb, out, quantizer, out_dtype, bias, bias_type, gelu, gelu_in, grad,
    workspace, workspace_size, accumulate, use_split_accumulator, comm_overlap=None, comm_type=None,
    extra_output=None, bulk_overlap=False, alpha=1.0, beta=None, **later,
):  # fmt: skip
    result = alpha * _gemm(a, transa, b, transb, bias, grad)
    if gelu:
        result = torch.nn.functional.gelu(result)
    if out is None:
        return [result.bfloat16(), None, None, None]
    if accumulate:
        result += (1.0 if beta is None else beta) * out
    return [out.copy_(result.view(out.shape)), None, None, None]


def te_general_grouped_gemm(
    a, transa, b, transb, outs, out_dtype, splits, biases, bias_type, single_output, gelu_outs,
    grad, workspaces, workspace_size, accumulate, use_split_accumulator, sms,
):  # fmt: skip
    for i, out in enumerate(outs[0].split(splits) if single_output else outs):
        out.copy_(_gemm(a[i], transa, b[i], transb, biases[i], grad) + (out if accumulate else 0))
    return biases


tex = types.SimpleNamespace(
    DType=DType, generic_gemm=generic_gemm, te_general_grouped_gemm=te_general_grouped_gemm
)


def _attend(given):
    flip = (lambda x: x.transpose(0, 1)) if given["qkv_layout"].startswith("sb") else (lambda x: x)
    names = {"q": "q", "k": "k", "v": "v", "d_o": "dout", "o": "out"}
    call = {new: flip(given[old]) for old, new in names.items() if old in given} | {
        "scale": given["attn_scale"],
        "causal": "causal" in given["attn_mask_type"],
        "window_size_left": given["window_size"][0],
        "cum_seq_q": given["cu_seqlens_q"],
    }
    lse, *results = _compute(call, False, "bottom_right" in given["attn_mask_type"])
    return (lse.mT if lse.dim() == 2 else lse)[..., None].contiguous(), *map(flip, results)


def fused_attn_fwd(
    is_training, max_seqlen_q, max_seqlen_kv, cu_seqlens_q, cu_seqlens_kv, q, k, v, fake_dtype,
    fused_attention_backend, attn_bias=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None,
    page_table_k=None, page_table_v=None, s_quantizer=None, o_quantizer=None, attn_scale=None,
    dropout=0.0, fast_zero_fill=True, qkv_layout="sbh3d", o_format="sbhd",
    qkv_scale_inv_format=None, attn_bias_type="no_bias", attn_mask_type="padding",
    softmax_type="vanilla", window_size=(-1, -1), bottom_right_diagonal=None, rng_gen=None,
    softmax_offset=None, return_max_logit=False, cuda_graph=False,
):  # fmt: skip
    lse, out, *_ = _attend(locals())
    # The real one advances its generator on every call.
    return out, [lse, torch.randint(9, (2,), generator=rng_gen)]


def fused_attn_bwd(
    max_seqlen_q, max_seqlen_kv, cu_seqlens_q, cu_seqlens_kv, q, k, v, o, d_o, fake_dtype,
    aux_ctx_tensors, fused_attention_backend, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None,
    s_quantizer=None, dp_quantizer=None, dqkv_quantizer=None, attn_scale=None, dropout=0.0,
    fast_zero_fill=True, qkv_layout="sbh3d", o_format="sbhd", do_format="sbhd", dqkv_layout="sbh3d",
    qkv_scale_inv_format=None, do_scale_inv_format=None, attn_bias_type="no_bias",
    attn_mask_type="padding", softmax_type="vanilla", window_size=(-1, -1),
    bottom_right_diagonal=None, deterministic=False, cuda_graph=False,
):  # fmt: skip
    return [*_attend(locals())[2:], None, None]


_CHECKPOINT = """
import torch

class _CheckpointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run_function, distribute, get_tracker, tp_group, context_fn, kwargs, *args):
        ctx.run_function, ctx.kwargs = run_function, kwargs
        ctx.save_for_backward(*args)
        return run_function(*args, **kwargs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            ctx.run_function(*inputs, **ctx.kwargs).backward(grad)
        return (None,) * 6 + tuple(x.grad for x in inputs)
"""


def write_package(folder):
    files = {
        "__init__": "__version__ = '2.18.0'",
        "pytorch/distributed": _CHECKPOINT,
        "pytorch/cpp_extensions/gemm": "from engine_stand_ins import tex",
        "pytorch/cpp_extensions/fused_attn": "from engine_stand_ins import *",
    }
    for name, source in files.items():
        path = folder / "transformer_engine" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
