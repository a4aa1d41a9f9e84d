"""Encoded frames, kept by content. A frame's visual tokens do not depend on its time or on its neighbours."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from parallelvlm.runtime.lru import LruCache


class EncodedFrame(NamedTuple):
    rows: Tensor  # [tokens, width], and then any rows that close the video
    deepstack: Sequence[Tensor]  # [tokens, width] each

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.rows, *self.deepstack))


def frame_key(pictures: Iterable[NDArray[np.uint8]], size: tuple[int, int]) -> Hashable:
    """`size` is what they will be scaled to, since Qwen makes equal pictures smaller in a longer video."""
    digests = ((picture.shape, hashlib.sha256(np.ascontiguousarray(picture).data).digest()) for picture in pictures)
    return "frame", size, *digests


class FrameCache:
    """The frames of one prompt. Each is encoded once, unless an equal one is in this prompt or in `shared`."""

    def __init__(self, key_of: Callable[[int], Hashable] | None, shared: LruCache | None, count: int) -> None:
        self._key_of, self._shared, self._count = key_of, shared if key_of else None, count
        self._keys: dict[int, Hashable] = {}
        self._encoded: dict[Hashable, EncodedFrame | None] = {}  # None until the tower has run on it

    def missing(self, frames: Iterable[int]) -> list[int]:
        """Which of these the tower has to encode. Each must be `put` before a later frame is asked for."""
        missing = []
        for frame in frames:
            key = self._keys[frame] = self._key_of(frame) if self._key_of else frame
            if key not in self._encoded:
                self._encoded[key] = self._shared.get(key) if self._shared else None
                missing += [frame] * (self._encoded[key] is None)
        return missing

    def put(self, frame: int, encoded: EncodedFrame) -> None:
        self._encoded[self._keys[frame]] = encoded
        if self._shared and encoded.nbytes * self._count <= self._shared.limit / 2:  # more would flush all else out
            self._shared.put(self._keys[frame], encoded)

    def get(self, frame: int) -> EncodedFrame:
        encoded = self._encoded[self._keys[frame]]
        assert encoded
        return encoded
