"""The many small nets that the CPU and the GPU benchmarks share."""

import torch

import torch_erm as erm

STEPS, RATE = 1000, 1e-2


def with_vmap(net, xs, ys):
    params = {
        name: p.detach().expand(len(xs), *p.shape).clone().requires_grad_()
        for name, p in net.named_parameters()
    }
    optimizer = torch.optim.Adam(params.values(), RATE, foreach=True)
    forward = torch.func.vmap(lambda own, x: torch.func.functional_call(net, own, (x,)))
    for _ in range(STEPS):
        optimizer.zero_grad()
        (forward(params, xs)[..., 0] - ys).square().mean(1).sum().backward()
        optimizer.step()
    return (forward(params, xs)[..., 0] - ys).square().mean().item()


def teachers(fits, rows):
    torch.manual_seed(0)
    net, xs = erm.ReLUNet(3, 4, 1), torch.randn(fits, rows, 3)
    ys = ((xs @ torch.randn(fits, 3, 4)).relu() @ torch.randn(fits, 4, 1))[..., 0]
    return net, xs, ys + 0.1 * torch.randn_like(ys)
