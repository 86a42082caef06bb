"""Least squares and logistic regression from 4 GB on disk, each in a process of its own."""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import torch_erm as erm
from scripts.benchmarks.measure import correlated

ROWS, COLUMNS, BLOCK = 10_000_000, 100, 50_000


def write(folder):
    torch.manual_seed(0)
    weight = torch.randn(COLUMNS) / 10
    with (folder / "x").open("wb") as xs, (folder / "y").open("wb") as ys:
        for _ in range(ROWS // BLOCK):
            x = correlated(BLOCK, COLUMNS, dtype=torch.float32)
            x.numpy().tofile(xs)
            (x @ weight + torch.randn(BLOCK)).numpy().tofile(ys)


def solve(folder, name, source):
    def targets(y):
        return y > 0 if name == "logistic" else y

    def batches():
        with (folder / "x").open("rb") as xs, (folder / "y").open("rb") as ys:
            while len(y := np.fromfile(ys, np.float32, BLOCK)):
                yield np.fromfile(xs, np.float32, len(y) * COLUMNS).reshape(len(y), -1), targets(y)

    data = batches
    if source != "batches":
        read = np.fromfile if source == "memory" else lambda *a: np.memmap(*a, mode="r")
        x = read(folder / "x", np.float32).reshape(ROWS, COLUMNS)
        data = x, targets(np.fromfile(folder / "y", np.float32))
    began = time.perf_counter()
    result = erm.fit(erm.Affine(COLUMNS).double(), getattr(erm.losses, name), data)
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3
    return time.perf_counter() - began, peak, result.status, result.model.weight.tolist()


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for name in ("squared", "logistic"):
            best = None
            for source in ("memory", "memmap", "batches"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, peak, status, weights = pool.apply(solve, (Path(folder), name, source))
                best = best or weights
                error = np.abs(np.subtract(weights, best)).max()
                print(
                    f"  {name} from {source}: {seconds:.1f} s, process peak {peak:.0f} MB, "
                    f"{status}, weights within {error:.0e}",
                    flush=True,
                )
