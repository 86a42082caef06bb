"""Many small nets on a GPU, against torch.func.vmap on the same one."""

import torch

import torch_erm as erm
from scripts.benchmarks.measure import report, timed
from scripts.benchmarks.nets import RATE, STEPS, teachers, with_vmap


def main():
    if not torch.cuda.is_available():
        print("  skipped: no CUDA GPU")
        return
    solver = erm.solvers.FirstOrder(torch.optim.Adam, RATE, STEPS)
    for fits in (256, 65_536):
        net, xs, ys = (part.cuda() for part in teachers(fits, 256))

        data = erm.Each(xs), erm.Each(ys)

        def fit(net=net, data=data):
            found = erm.fit_many(net, erm.losses.squared, data, solver=solver, memory=16e9)
            return found.train_risk.mean().item()

        risk, _, ours = timed(fit, 2)
        peer_risk, _, peer = timed(lambda a=(net, xs, ys): with_vmap(*a), 2)
        report(f"{fits:,} nets", ours, "vmap", peer, 2, f"risk {risk:.4f} and {peer_risk:.4f}")
