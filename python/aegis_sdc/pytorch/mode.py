"""PyTorch's settings that change a kernel's bits. They are only read, never changed."""

from typing import Any

import torch

from aegis_sdc.pytorch.interception import hidden_from_compiler

_C: Any = torch._C
_FRACTION_BITS = {"tf32": 10, "bf16": 7}
#: Only later versions of PyTorch can change these while running.
_WORKSPACE_SIZES = [
    getattr(_C, name)
    for name in ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    if hasattr(_C, name)
]


@hidden_from_compiler
def read_mode(on_gpu: bool) -> tuple[int, int, bool, bool]:
    """Return the members of the library's `Mode`."""
    precision = _C._get_fp32_precision_getter("cuda" if on_gpu else "mkldnn", "matmul")
    bits = _FRACTION_BITS.get(precision, 23)
    deterministic = _C._get_deterministic_algorithms()
    if not on_gpu:
        # Asking for the thread count also makes PyTorch apply it to a new thread.
        digest = hash((precision, deterministic, _C.get_num_threads(), _C._get_mkldnn_enabled()))
        return digest, bits, False, False
    bf16 = _C._get_cublas_allow_bf16_reduced_precision_reduction()
    fp16 = _C._get_cublas_allow_fp16_reduced_precision_reduction()
    fp16_accumulation = _C._get_cublas_allow_fp16_accumulation()
    library = _C._get_blas_preferred_backend(), _C._get_sm_carveout_experimental()
    tuned = _C._cuda_tunableop_is_enabled()
    workspaces = tuple(read() for read in _WORKSPACE_SIZES)
    digest = hash(
        (precision, deterministic, bf16, fp16, fp16_accumulation, library, tuned, workspaces)
    )
    return digest, bits, bf16[0] or fp16[0], fp16_accumulation
