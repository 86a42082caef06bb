"""Signs in the rows themselves that they are not independent draws."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_erm.data.sparse import SparseRows
from torch_erm.estimates import clopper_pearson

_CHANCE = 1e-4
_MANY = 16
_ENTRIES_PER_BLOCK = 2**22


def copied_rows(ours: np.ndarray, theirs: np.ndarray) -> int:
    """How many of `theirs` are among `ours`, or 0 if independent draws would explain that."""
    shared = int(np.isin(theirs, ours).sum())
    if not shared:
        return 0
    # With few possible rows everything repeats, and only the order gives a copy away.
    short = min(len(ours), len(theirs))
    varied = short - np.unique(theirs[:short], return_counts=True)[1].max() >= _MANY
    ends = (slice(short), slice(-short, None))
    if varied and any(np.array_equal(ours[end], theirs[end]) for end in ends):
        return shared
    _, group, sizes = np.unique(np.append(ours, theirs), return_inverse=True, return_counts=True)
    in_first = np.bincount(group[: len(ours)], minlength=len(sizes))
    if in_first.max() == 1 and (sizes - in_first).max() == 1:
        return shared
    # Were the samples alike, a row that occurs twice would be split between them at this rate.
    total, pairs = len(group), in_first[sizes == 2]
    rate = 2 * len(ours) * len(theirs) / (total * (total - 1))
    split = int((pairs == 1).sum())
    return shared if split and clopper_pearson(split, len(pairs), _CHANCE, "lower")[0] > rate else 0


def copies_of_each(rows: np.ndarray) -> int:
    """How many times the whole sample was repeated, or 1 if chance would explain that."""
    counts = np.unique(rows, return_counts=True)[1]
    return int(np.gcd.reduce(counts)) if len(counts) >= _MANY else 1


def standardised(*parts: Tensor) -> bool:
    """Whether a column of these rows together has mean 0 and variance 1, past any chance."""
    if len({part.shape[1:] for part in parts}) > 1 or (n := sum(map(len, parts))) < 3:
        return False
    size = _ENTRIES_PER_BLOCK // parts[0][0].numel() + 1
    blocks = [block for part in parts for block in part.reshape(len(part), -1).split(size)]
    mean, square = (
        torch.stack([block.double().pow(power).sum(0) for block in blocks]).sum(0) / n
        for power in (1, 2)
    )
    unit = torch.minimum((square - 1).abs(), (square * n / (n - 1) - 1).abs()) < 1e-5
    # Balanced signs or small integers have these moments by luck.
    fractional = (blocks[0] != blocks[0].double().round()).any(0)
    return bool((unit & (mean.abs() < 1e-6) & fractional).any())


def fingerprints(*parts: Tensor | SparseRows) -> np.ndarray:
    """A 64-bit hash of each row, which may have several parts."""
    source, total = np.random.default_rng(0), np.zeros(len(parts[0]), dtype=np.uint64)
    for part in parts:
        factors = 2 * source.integers(2**63, size=math.prod(part.shape[1:]), dtype=np.uint64) + 1
        if isinstance(part, SparseRows):
            terms = _bits(part.values) * factors[part.columns.numpy(force=True)]
            np.add.at(total, part.owners().numpy(force=True), terms)
        else:
            blocks = part.reshape(len(part), -1).split(_ENTRIES_PER_BLOCK // len(factors) + 1)
            total += np.concatenate([_bits(block) @ factors for block in blocks])
    return total


def _bits(values: Tensor) -> np.ndarray:
    bits = (values.to("cpu", torch.float64) + 0.0).contiguous().numpy().view(np.uint64)
    # Round numbers differ only in their high bits, which a product alone would mostly lose.
    return bits ^ (bits >> np.uint64(32))
