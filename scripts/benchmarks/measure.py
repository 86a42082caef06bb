"""Timing and memory measurement."""

import ctypes
import re
import time
from pathlib import Path

import torch

_PATIENCE_SECONDS = 3


def timed(function, repeats=5):
    """The last result, the first call's seconds, and the least seconds of the later calls."""
    time.sleep(0.3)  # The threads of the library timed before spin for a while.
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - began)
    return result, seconds[0], min(seconds[1:])


def extra_megabytes(function):
    """How far a call raises the resident memory at its peak. Linux only."""

    def read(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)  # Memory freed earlier must not hide what the call needs.
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    function()
    return read("VmHWM") - before


def correlated(*shape, dtype=torch.float64, rho=0.5):
    """Standard normal features in which columns i and j have correlation `rho ** |i - j|`."""
    index = torch.arange(shape[-1])
    root = torch.linalg.cholesky(rho ** (index[:, None] - index).abs().double())
    return torch.randn(shape, dtype=dtype) @ root.T.to(dtype)


def report(work, ours, peer_name, peer, target=None, note=""):
    verdict = (
        ""
        if target is None
        else f" (target {target}x{'' if peer / ours >= target else ', MISSED'})"
    )
    print(
        f"  {work}: {ours * 1e3:.4g} ms; {peer_name} {peer * 1e3:.4g} ms; "
        f"{peer / ours:.2f}x{verdict}{note and '; '}{note}",
        flush=True,
    )


def fastest_accurate(candidates, excess, limit, repeats=3):
    """The name and seconds of the fastest peer setting whose `excess` objective is within `limit`.

    `candidates` maps a name to a function of the tolerance, which is tightened only as needed.
    """
    found = []
    for name, solve in candidates.items():
        solve(1.0)  # Some peers compile on their first call.
        for tol in (10.0**-power for power in range(2, 13)):
            began = time.perf_counter()
            answer = solve(tol)
            seconds, error = time.perf_counter() - began, excess(answer)
            if error <= limit or seconds > _PATIENCE_SECONDS:
                break
        label = (
            f"{name} (tol {tol:g}{'' if error <= limit else f', stopped at excess {error:.0e}'})"
        )
        if seconds <= _PATIENCE_SECONDS:
            seconds = timed(lambda f=solve, t=tol: f(t), repeats)[2]
        found.append((error > limit, seconds, label))
    _, seconds, label = min(found)
    return label, seconds


def costs(function, cold, excess):
    return f"cold {cold * 1e3:.0f} ms, {extra_megabytes(function):.0f} MB, excess {excess:.0e}"


def labels_for(x, classes=2, signal=2.0):
    """Labels 0..classes-1 from a logistic model whose scores have a spread of about `signal`."""
    weight = torch.randn(*x.shape[:-2], x.shape[-1], classes, dtype=x.dtype)
    scores = x @ weight * (signal / (2 * x.shape[-1]) ** 0.5)
    return torch.distributions.Categorical(logits=scores).sample()
