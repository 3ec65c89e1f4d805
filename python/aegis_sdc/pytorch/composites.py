"""Lets `intercept` reach operators that PyTorch implements once for all back ends."""

import torch

_libraries: list[torch.library.Library] = []


def pin_to_back_ends(operator: str) -> None:
    """Register the operator's shared kernel for the CPU and for CUDA, where they have none."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(operator):
        return
    if not has_kernel(operator, "CompositeExplicitAutograd"):
        return
    namespace, _, name = operator.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    for key in ("CPU", "CUDA"):
        if not has_kernel(operator, key):
            shared = torch.library.get_kernel(operator, key)
            library.impl(name, shared.call_boxed, key, with_keyset=True)
