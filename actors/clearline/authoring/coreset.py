"""A few vectors that stand for many: each one left out lies close to one that is kept."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

_POOL_FACTOR = 8  # vectors held between reductions, as a multiple of those kept
_SKETCH_WIDTH = 64  # a random projection this wide keeps distances well enough to choose by


def coreset(batches: Iterable[Vectors], size: int) -> Vectors:
    """At most `size` rows of the batches, in memory that does not grow with their number."""
    pool: list[Vectors] = []
    for batch in batches:
        pool.append(batch)
        if sum(map(len, pool)) >= size * _POOL_FACTOR:
            pool = [_farthest_first(np.concatenate(pool), size)]
    return _farthest_first(np.concatenate(pool), size)


def _farthest_first(vectors: Vectors, size: int) -> Vectors:
    if len(vectors) <= size:
        return vectors
    projection = np.random.default_rng(0).standard_normal(
        (vectors.shape[1], _SKETCH_WIDTH), np.float32
    )
    sketches = vectors @ projection
    lengths = np.square(sketches).sum(axis=1)
    gaps = np.full(len(vectors), np.inf, np.float32)  # squared, to the nearest one chosen
    chosen = []
    for _ in range(size):
        farthest = int(gaps.argmax())
        chosen.append(farthest)
        distances = lengths + lengths[farthest] - 2 * (sketches @ sketches[farthest])
        np.minimum(gaps, distances, out=gaps)
    return vectors[chosen]
