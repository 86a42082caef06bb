"""Recovering 3→4→1 teachers, against one torch.optim.LBFGS run each."""

import torch

import torch_erm as erm
from scripts.benchmarks.measure import report, timed


def teacher_sample(bias):
    teacher, x = erm.ReLUNet(3, 4, 1, bias=bias).requires_grad_(False), torch.randn(512, 3)
    for parameter in teacher.parameters():
        parameter.normal_()
    y = teacher(x)
    return x, y / y.std()


def with_lbfgs(net, x, y):
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        risk = (net(x) - y).square().mean()
        risk.backward()
        return risk

    optimizer.step(closure)
    return closure().item()


def with_fit(net, x, y):
    return erm.fit(net, erm.losses.squared, (x, y)).train_risk


def compare(bias):
    torch.manual_seed(0)
    samples = [teacher_sample(bias) for _ in range(30)]

    def recovered(method):
        torch.manual_seed(1)
        return sum(method(erm.ReLUNet(3, 4, 1, bias=bias), *sample) < 1e-6 for sample in samples)

    (ours, _, our_time), (peer, _, peer_time) = (
        timed(lambda method=method: recovered(method), 2) for method in (with_fit, with_lbfgs)
    )
    note = f"risk under 1e-6 on {ours} of 30, against {peer}"
    report(f"one teacher, bias={bias}", our_time / 30, "LBFGS", peer_time / 30, 4, note)


def main():
    compare(bias=False)
    compare(bias=True)
