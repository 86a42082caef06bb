"""Published data sets with known answers, read from `../shared/data` where that folder exists."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Name: polynomial degree, or None where the file holds all the features.
NIST_LINEAR = {"Filip": 10, "Longley": None, "NoInt1": None, "NoInt2": None, "Norris": 1}
NIST_LINEAR |= {"Pontius": 2} | {f"Wampler{number}": 5 for number in range(1, 6)}

NIST_FORMULAS = {
    "Chwirut2": lambda b, x: torch.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Gauss1": lambda b, x: (
        b[0] * torch.exp(-b[1] * x)
        + b[2] * torch.exp(-((x - b[3]) ** 2) / b[4] ** 2)
        + b[5] * torch.exp(-((x - b[6]) ** 2) / b[7] ** 2)
    ),
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos3": lambda b, x: sum(b[i] * torch.exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH17": lambda b, x: b[0] + b[1] * torch.exp(-x * b[3]) + b[2] * torch.exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - torch.exp(-b[1] * x)),
    "Rat42": lambda b, x: b[0] / (1 + torch.exp(b[1] - b[2] * x)),
    "Thurber": lambda b, x: (
        (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)
    ),
}


class Formula(nn.Module):
    def __init__(self, formula, start):
        super().__init__()
        self.formula = formula
        self.b = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, x):
        return self.formula(self.b, x)


def path(name):
    if not (DATA / name).exists():
        pytest.skip(f"the reference file ../shared/data/{name} is absent")
    return DATA / name


def table(name, **options):
    return pd.read_csv(path(f"tables/{name}"), **options)


def nist(folder, name):
    """x, y, and the numbers on each parameter's line of the header."""
    lines = path(f"{folder}/{name}.dat").read_text().splitlines()
    rows = np.loadtxt(lines[60:])
    found = (re.match(r"\s*[Bb]\d+\s+=?\s*(-?\d.*)", line) for line in lines[:60])
    header = np.array([match[1].split() for match in found if match], dtype=float)
    return rows[:, 1:], rows[:, 0], header


def correct_digits(found, certified):
    return float(-np.log10(np.max(np.abs(np.asarray(found) / certified - 1)) + 1e-17))
