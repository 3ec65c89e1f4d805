"""An FP8 layer and ragged experts, one of them empty, in a training loop."""

import torch

from product_support import E4M3

STEPS = 8


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def multiply(a, b):
        """Of rows by rows."""
        of_a, of_b = (x.abs().amax(1, keepdim=True).float().clamp(1e-12) / 256 for x in (a, b))
        a, b = (a / of_a).to(E4M3).contiguous(), (b / of_b).to(E4M3).contiguous()
        return torch._scaled_mm(a, b.mT, of_a, of_b.mT, out_dtype=torch.bfloat16)

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return Fp8Linear.multiply(x, weight)

    @staticmethod
    def backward(ctx, grad):
        return None, Fp8Linear.multiply(grad.mT, ctx.saved_tensors[0].mT)


def loss(x, dense, experts, ends):
    return torch._grouped_mm(Fp8Linear.apply(x, dense), experts.mT, ends).square().mean()


def train(device, loss_of=loss):
    """Returns the weights. A recompilation after the first step is an error."""
    torch.manual_seed(0)
    ends = torch.tensor([3, 3, 140, 256], dtype=torch.int32, device=device)
    shapes = (256, 64), (64, 64), (4, 32, 64)
    x, *weights = (torch.randn(shape, device=device).bfloat16() / 4 for shape in shapes)
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights], 1.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss_of(x, *weights, ends).backward()
        optimizer.step()
    return weights
