"""Train a CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and watch the gap open.

The four idx files come from Debian's dataset-fashion-mnist package, or from a folder that you name.
Stop it at any time: the same command continues from the checkpoint.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import torch_erm as erm
from torch_erm import losses, solvers

FOLDER, BATCH, RATE = Path("/usr/share/datasets/fashion-mnist"), 128, 5e-3


def read(folder, part):
    def values(name, header):
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    return values("images-idx3", 16).view(-1, 1, 28, 28) / 255, values("labels-idx1", 8).long()


def network():
    def block(before, after):
        return (
            nn.Conv2d(before, after, 3, padding=1),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        )

    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head).to(memory_format=torch.channels_last)


def schedule(epochs, rows):
    updates = epochs * -(-rows // BATCH)
    return lambda optimizer: OneCycleLR(optimizer, RATE, total_steps=updates)


def train(model, data, test, epochs, **options):
    scheduler = schedule(epochs, len(data[1]))
    solver = solvers.FirstOrder(torch.optim.Adam, RATE, epochs, BATCH, scheduler=scheduler)
    metrics = [losses.zero_one]
    return erm.fit(
        model, losses.cross_entropy, data, test=test, solver=solver, metrics=metrics, **options
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    if not (given.folder / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{given.folder} does not hold train-images-idx3-ubyte.gz")
    torch.manual_seed(0)
    result = train(
        network(),
        read(given.folder, "train"),
        read(given.folder, "t10k"),
        given.epochs,
        device=given.device,
        log_dir="runs/fashion_mnist",
        checkpoint=f"runs/fashion_mnist_{given.epochs}_epochs.checkpoint",
    )
    print(result)
    print(f"test accuracy {1 - result.test_metrics['zero_one']:.2%}")
