"""The time and the recall of a search, in a copy of an index that is filled up with synthetic vectors.

They are drawn from a normal distribution with the mean and covariance of the real ones, in scenes of similar frames.
The queries are real texts, which lie far from all frames. That is the hard case for a clustered index.
"""

import argparse
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parallelvlm import VideoIndex
from parallelvlm.index.embedders import Embedders
from parallelvlm.index.searching import FRAMES
from parallelvlm.index.store import Store
from parallelvlm.models.loading import choose_device
from parallelvlm.options import HubOptions
from parallelvlm.vision.embedder import Vectors

SCENE_FRAMES = 10
FRAME_SPREAD = 0.3  # of a scene's frames, where that of the scenes is 1
ROWS_AT_ONCE = 20_000
RECALL_AT = (10, 100)


class Synthetic:
    def __init__(self, real: Vectors) -> None:
        self._random, self._mean = np.random.default_rng(0), real.mean(0)
        _, spreads, axes = np.linalg.svd(real - self._mean, full_matrices=False)
        self._axes = (spreads[:, None] * axes / np.sqrt(len(real))).astype(np.float32)
        self._offsets = FRAME_SPREAD * self._deviations(ROWS_AT_ONCE)

    def _deviations(self, count: int) -> Vectors:
        return np.asarray(self._random.standard_normal((count, len(self._axes)), np.float32) @ self._axes)

    def rows(self, count: int) -> Vectors:
        scenes = self._mean + self._deviations(-(-count // SCENE_FRAMES))
        rows = scenes.repeat(SCENE_FRAMES, 0)[:count] + self._random.permutation(self._offsets)[:count]
        unit: Vectors = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return unit


def _median_ms(search: Callable[[Any], object], queries: Sequence[Any]) -> float:
    seconds = []
    for query in queries:
        began = time.perf_counter()
        search(query)
        seconds.append(time.perf_counter() - began)
    return 1e3 * median(seconds)


def _recall(found: NDArray[np.float32], exact: NDArray[np.float32], count: int) -> float:
    """The share of the best frames that were found. They are compared by cosine, since frames that repeat are equal."""
    best = np.sort(exact)[-count:]
    return float((found[: len(best)] >= best[0] - 1e-5).sum() / len(best))


def measure(
    original: Path, scratch: Path, video: Path, queries: Sequence[str], arguments: argparse.Namespace
) -> Iterator[tuple[str, str]]:
    folder = shutil.copytree(original, scratch / "filled")
    store, index = Store(folder, create=False), VideoIndex(folder, device=arguments.device)
    embedder = Embedders(store, None, None, choose_device(arguments.device), HubOptions()).frames
    texts = np.stack([embedder.embed_text(query) for query in queries]).astype(np.float16)  # as LanceDB rounds them
    texts = texts.astype(np.float32)
    entry = store.catalog.entry_with(store.content(video, video.stat().st_size).sha256)
    assert entry
    real = store.frames.of_video(entry.id, embedder.width).vectors
    synthetic, cosines, rows = Synthetic(real), [real @ texts.T], len(real)
    for size in sorted(arguments.sizes):
        while rows < size:
            vectors = synthetic.rows(min(size - rows, ROWS_AT_ONCE))
            starts = entry.duration + rows + np.arange(len(vectors))
            store.frames.append(entry.id, starts.tolist(), (starts + 1).tolist(), vectors)
            cosines.append(vectors.astype(np.float16).astype(np.float32) @ texts.T)
            rows += len(vectors)
        store.frames.compact()
        found = [store.frames.nearest(text, FRAMES).cosines for text in texts]
        exact = np.concatenate(cosines).T
        recalls = [mean(_recall(*pair, count) for pair in zip(found, exact, strict=True)) for count in RECALL_AT]
        index.search(queries[0])  # loads its model
        lookup = _median_ms(lambda text: store.frames.nearest(text, FRAMES), list(texts))
        parts = [f"{_median_ms(index.search, queries):.0f} ms, of which the lookup takes {lookup:.0f} ms"]
        parts += [f"recall at {count} is {recall:.1%}" for count, recall in zip(RECALL_AT, recalls, strict=True)]
        yield f"A search of {rows:,} frames, {rows - len(real):,} of them synthetic", "; ".join(parts)
