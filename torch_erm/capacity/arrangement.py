"""Every labelling of some vectors by the sign of a linear function.

Each vector cuts the space of weights with a hyperplane, and the labellings are the cells. In r
dimensions a cell's corners are rays on r - 1 hyperplanes, so listing those rays finds every cell,
and the sum of a cell's corners lies well inside it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.hypotheses.enumerable import TooManyBehaviours, check_enumeration, sauer_shelah

Array = NDArray[Any]

MAX_CORNERS = 2**28
_ENTRIES_PER_BLOCK = 2**20
_ON_PLANE = 2e-14
_EPS = float(np.finfo(np.float64).eps)
_MOST_SLIVERS_BY_CHANCE = 1e-3


def cover(n: int, dimension: int) -> int:
    """Cover's count of the labellings of n vectors in general position.

    >>> cover(40, 3)
    1562
    """
    return 2 * sauer_shelah(n - 1, dimension - 1) if n and dimension else 1


def separations(features: Array, constant: bool, eps: float) -> tuple[Array, Array]:
    """Weights, with any bias last, for each labelling of the rows; and their relative margins.

    `eps` is the precision in which the features were given. No weights put a row on the boundary,
    except a row of zeros where there is no `constant`.
    """
    rows = np.unique(features + 0.0, axis=0)
    rows = np.column_stack([rows, np.ones(len(rows))]) if constant else rows[rows.any(1)]
    if not len(rows):
        return np.zeros((1, rows.shape[1])), np.ones(1)
    sizes = np.abs(rows).max(0)
    origin = np.append(rows[0, :-1], 0) * constant
    scale = np.where(sizes > 0, sizes, 1)
    centred = (rows - origin) / scale
    _, values, directions = np.linalg.svd(centred, full_matrices=False)
    kept = values > 2 * eps * math.sqrt(rows.size)
    basis = directions[kept].T / values[kept]
    _check_size(len(rows), int(kept.sum()), len(features))

    weights = _Arrangement(centred @ basis).interior_points() @ basis.T / scale
    weights[:, -1] -= weights @ origin
    blocks = np.array_split(weights, len(weights) * len(rows) // _ENTRIES_PER_BLOCK + 1)
    least = np.concatenate([np.abs(block @ rows.T).min(1) for block in blocks])
    margins = least / np.maximum(np.abs(weights) @ sizes, np.finfo(np.float64).tiny)
    real = margins > 2 * _EPS
    # Rounding opens slivers between collinear points. A rare one is a true cell that is thin.
    if (margins[real] <= eps).mean() > _MOST_SLIVERS_BY_CHANCE:
        real = margins > eps
    return weights[real] / least[real, None], margins[real]


def _check_size(n: int, rank: int, points: int) -> None:
    check_enumeration(cover(n, rank), points)
    if (corners := math.comb(n, rank - 1) << (rank - 1)) > MAX_CORNERS:
        raise TooManyBehaviours(
            f"the {cover(n, rank):,} behaviours of these points have {corners:,} corners to "
            f"visit; the limit is {MAX_CORNERS:,}. Use fewer points."
        )


class _Arrangement:
    """A cell's key is the sum, modulo 2⁶⁴, of a random number for each vector that it labels +1."""

    def __init__(self, vectors: Array) -> None:
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        self.codes = np.random.default_rng(0).integers(2**64, size=len(vectors), dtype=np.uint64)
        self.known: dict[bytes, Array] = {}

    def interior_points(self) -> Array:
        keys, sums = self.codes[:0], self.vectors[:0]
        waiting: list[tuple[Array, Array]] = []

        def merged() -> tuple[Array, Array]:
            every = np.concatenate([keys, *(own.ravel() for own, _ in waiting)])
            rays = np.concatenate([sums, *(r.repeat(own.shape[1], 0) for own, r in waiting)])
            distinct, cell = np.unique(every, return_inverse=True)
            waiting.clear()
            return distinct, np.column_stack([np.bincount(cell, column) for column in rays.T])

        entries = 0
        for corner in self._corners(np.arange(len(self.vectors)), self.vectors):
            waiting.append(corner)
            if (entries := entries + corner[0].size) > max(_ENTRIES_PER_BLOCK, len(keys)):
                (keys, sums), entries = merged(), 0
        return merged()[1]

    def _corners(self, members: Array, vectors: Array) -> Iterator[tuple[Array, Array]]:
        """Rays `(m, r)`, after the keys `(m, cells)` of the cells that meet at each."""
        (n, rank), codes = vectors.shape, self.codes[members]
        choices = (np.arange(1 << (rank - 1))[:, None] >> np.arange(rank - 1) & 1).astype(np.uint64)
        seen: set[bytes] = set()
        for subsets in _subsets(n, rank - 1, _ENTRIES_PER_BLOCK // max(n, len(choices)) + 1):
            frames, triangles = np.linalg.qr(vectors[subsets].swapaxes(1, 2), mode="complete")
            independent = (np.abs(triangles.diagonal(0, 1, 2)) > _ON_PLANE).all(1)
            subsets, frames = subsets[independent], frames[independent]
            rays = frames[..., -1]
            heights = rays @ vectors.T
            np.put_along_axis(heights, subsets, 0, 1)
            above, below = (heights > _ON_PLANE) @ codes, (heights < -_ON_PLANE) @ codes
            on_plane = np.abs(heights) <= _ON_PLANE
            simple = on_plane.sum(1) == rank - 1
            around = codes[subsets[simple]] @ choices.T
            yield above[simple, None] + around, rays[simple]
            yield below[simple, None] + around, -rays[simple]
            for corner in np.flatnonzero(~simple):
                if (name := on_plane[corner].tobytes()) not in seen:
                    seen.add(name)
                    flat = on_plane[corner]
                    around = self._keys(members[flat], vectors[flat] @ frames[corner, :, :-1])
                    yield above[corner] + around[None], rays[None, corner]
                    yield below[corner] + around[None], -rays[None, corner]

    def _keys(self, members: Array, vectors: Array) -> Array:
        """The cells of the vectors that meet at one ray, in one dimension fewer."""
        if (name := members.tobytes()) not in self.known:
            found = [keys.ravel() for keys, _ in self._corners(members, vectors)]
            self.known[name] = np.unique(np.concatenate(found))
        return self.known[name]


def _subsets(n: int, size: int, per_block: int) -> Iterator[Array]:
    every = itertools.combinations(range(n), size)
    while block := list(itertools.islice(every, per_block)):
        yield np.array(block, dtype=np.int64)
