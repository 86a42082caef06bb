"""Fits that test_distributed.py makes alone, and under torchrun with `folder` as the argument."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import torch_erm as erm
from torch_erm import Each, losses, penalties, solvers
from torch_erm.data import streams
from torch_erm.training.resuming import checkpoint


def sample():
    generator = torch.Generator().manual_seed(0)
    x, noise = (torch.randn(101, d, generator=generator, dtype=torch.float64) for d in (3, 1))
    return x, x[:, 0] - x[:, 1].relu() + noise[:, 0]


def net(*middle):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *middle, nn.Linear(4, 1)).double()


def outcomes(rank=0, **options):
    x, y = sample()
    adam, lasso = solvers.FirstOrder(epochs=3, batch_size=33), penalties.L1(0.01)
    weights, batches = torch.arange(101.0), [(x[:60], y[:60]), (x[60:], y[60:])]
    calls = {
        "least squares": lambda: (erm.Affine(3), losses.squared, (x, y), {"weights": weights}),
        "logistic": lambda: (erm.Affine(3), losses.logistic, (x, y > 0), {}),
        "hinge": lambda: (erm.Affine(3), losses.hinge, (x, y > 0), {}),
        "lasso": lambda: (erm.Affine(3), losses.huber(), (x, y), {"penalty": lasso}),
        "gauss-newton": lambda: (net(), losses.squared, (x, y), {"max_steps": 10}),
        "lbfgs": lambda: (
            net(),
            losses.squared,
            (x, y),
            {"solver": solvers.LBFGS(), "max_steps": 9},
        ),
        "adam": lambda: (net(), losses.squared, (x, y), {"solver": adam, "validation": (x, y)}),
        "whole": lambda: (net(), losses.squared, (x, y), {"solver": solvers.FirstOrder(epochs=5)}),
        "streamed adam": lambda: (net(), losses.squared, batches, {"solver": adam}),
        "streamed logistic": lambda: (
            erm.Affine(3),
            losses.logistic,
            [(a, b > 0) for a, b in batches],
            {},
        ),
    }
    found, limit = {}, streams.MEMORY_BYTES
    for name, make in calls.items():
        torch.manual_seed(rank)
        *arguments, own = make()
        streams.MEMORY_BYTES = 0 if name.startswith("streamed") else limit
        found[name] = erm.fit(*arguments, **own, **options).model.state_dict()
    streams.MEMORY_BYTES = limit
    for fits in (1, 5):
        ridge = penalties.L2(Each(torch.logspace(-2, 0, fits)))
        many = erm.fit_many(erm.Affine(3), losses.logistic, (x, y > 0), penalty=ridge, **options)
        found[f"{fits} fits"] = many.params
    return found


def main(folder):
    rank = int(os.environ["RANK"])
    found = {"alike": outcomes(rank, distributed=True)}
    try:
        erm.fit(erm.Affine(3), losses.squared, [t[rank:] for t in sample()], distributed=True)
    except ValueError as error:
        found["refusal"] = str(error)

    def noisy(**options):
        torch.manual_seed(0)
        solver = solvers.FirstOrder(epochs=6, batch_size=20)
        model = net(nn.BatchNorm1d(4), nn.Dropout(0.2))
        return erm.fit(model, losses.squared, sample(), solver=solver, distributed=True, **options)

    def die(moment):
        if rank == 1 and moment.step == 3 and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    found["noisy"] = noisy().model.state_dict()
    checkpoint._SECONDS = 0
    checkpoint._MOST_SHARE_OF_TIME = float("inf")
    result = noisy(checkpoint=folder / "fit", log_dir=folder / "log", callbacks=[die])
    found |= {"resumed": result.model.state_dict(), "log": str(result.log_dir)}
    torch.save(found, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
