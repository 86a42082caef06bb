"""What logging adds to a fit of a second or more."""

import tempfile

import torch

import torch_erm as erm
from scripts.benchmarks.measure import timed


def main():
    torch.manual_seed(0)
    source = erm.data.GaussianClasses([1.0, 0.5])
    train, test = source.sample(4000), source.sample(4000)

    def fit(log_dir):
        return erm.fit(
            erm.ReLUNet(2, 32, 1),
            erm.losses.logistic,
            train,
            test=test,
            metrics=[erm.losses.zero_one],
            solver=erm.solvers.FirstOrder(epochs=2000),
            log_dir=log_dir,
        )

    with tempfile.TemporaryDirectory() as folder:
        rounds = [[timed(lambda d=d: fit(d), 1)[2] for d in (None, folder)] for _ in range(4)]
    plain, logged = map(min, zip(*rounds, strict=True))
    print(f"  {plain:.2f} s plain, {logged:.2f} s logged: {logged / plain - 1:+.1%} (target 10%)")
