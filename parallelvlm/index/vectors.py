"""A LanceDB table of embeddings, each for a stretch of a video. Its writers must take turns."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parallelvlm.errors import ParallelVLMError, first_line, is_disk_full, system_reason
from parallelvlm.vision.embedder import Vectors
from parallelvlm.vision.scan import Scan

EXACT_ROWS = 20_000  # a smaller table is searched in full. A larger one is clustered (IVF), with 8-bit vectors
RETRAINING_GROWTH = 4  # the clusters are found anew once the table has grown by this factor
# The clusters that a search reads: all of them up to a million rows. A text lies far from every centre, so the nearest
# tenth of them missed its best frame half of the time.
PROBES = 512
WRITES_BETWEEN_COMPACTIONS = 64  # each write leaves a file, whose rows are searched in full until then
FRAGMENT_ROWS = 16_384  # compaction leaves larger files alone, which bounds its memory and time
READER_PATIENCE = timedelta(minutes=1)  # a search in another process may still be reading the files that it replaced
CACHE_BYTES = 1 << 30
COLUMNS = ["video", "start_time", "end_time"]


class Rows(NamedTuple):
    videos: NDArray[np.int64]
    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    cosines: Vectors


def import_lancedb() -> Any:
    try:
        import lancedb
    except ImportError as error:
        remedy = "pip install 'parallelvlm[index]', on Python 3.11 or later"
        raise ParallelVLMError(f"an index needs LanceDB: {remedy}") from error
    return lancedb


class VectorTable:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._table: Any = None
        self._compaction_is_due = False

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            if is_disk_full(error):
                problem = f"{system_reason(error)}; free some space, and run the same command again"
            else:
                problem = f"{first_line(error)}; if it is damaged, restore the index or make a new one"
            raise ParallelVLMError(f"cannot {verb} {self._folder}: {problem}") from error

    def _connect(self) -> Any:
        lancedb = import_lancedb()
        session = lancedb.Session(index_cache_size_bytes=CACHE_BYTES, metadata_cache_size_bytes=CACHE_BYTES // 16)
        return lancedb.connect(self._folder, session=session)

    def _latest(self) -> Any:
        """The table with all that any process has written. It is None before the first write."""
        if self._table is not None:
            self._table.checkout_latest()
        elif any(self._folder.glob(f"{self._name}.lance/_versions/*.manifest")):
            self._table = self._connect().open_table(self._name)
        return self._table

    def __len__(self) -> int:
        with self._explained("read"):
            return 0 if (table := self._latest()) is None else int(table.count_rows())

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        with self._explained("write"):
            table = self._latest()
            before = 0 if table is None else table.version
            yield table
            after = 0 if self._table is None else self._table.version
            self._compaction_is_due |= after // WRITES_BETWEEN_COMPACTIONS > before // WRITES_BETWEEN_COMPACTIONS

    def append(self, video: int, starts: Sequence[float], ends: Sequence[float], vectors: Vectors) -> None:
        columns = [np.full(len(vectors), video, np.int64), np.asarray(starts, float), np.asarray(ends, float)]
        halves = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float16).ravel(), vectors.shape[1])
        rows = pa.table([*columns, halves], names=[*COLUMNS, "vector"])
        with self._writing() as table:
            if table is None:
                self._table = self._connect().create_table(self._name, rows)
            else:
                table.add(rows)

    def delete(self, video: int, since: float = 0) -> None:
        condition = f"video = {video:d}" + f" AND start_time >= {since!r}" * (since > 0)
        with self._writing() as table:
            if table is not None and table.count_rows(condition):
                table.delete(condition)

    def compact_if_due(self) -> None:
        if self._compaction_is_due:
            self.compact()

    def compact(self, frees_all: bool = False) -> None:
        """Joins small files, drops what a kill left, and adds new rows to the clusters.

        With `frees_all`, no deleted row stays on disk, and a search that is under way may fail.
        """
        patience = timedelta(milliseconds=1) if frees_all else READER_PATIENCE
        options = {"target_rows_per_fragment": FRAGMENT_ROWS, "num_threads": 1}
        options |= {"materialize_deletions_threshold": 0} if frees_all else {}
        with self._explained("write"):
            if (table := self._latest()) is not None:
                table.optimize(cleanup_older_than=patience, delete_unverified=True, compaction_options=options)
                self._cluster(table)
        self._compaction_is_due = False

    def _cluster(self, table: Any) -> None:
        """An IVF index is named after the number of rows that it was trained on."""
        from lancedb.index import IvfSq

        rows, names = table.count_rows(), [each.name for each in table.list_indices()]
        trained = max((int(name.removeprefix("ivf_")) for name in names), default=0)
        if rows >= max(EXACT_ROWS, RETRAINING_GROWTH * trained):
            clusters = max(math.isqrt(rows) // 2, 1)
            config = IvfSq(distance_type="dot", num_partitions=clusters, sample_rate=64, max_iterations=10)
            table.create_index("vector", config=config, name=f"ivf_{rows}")
            trained = rows
        for name in set(names) - {f"ivf_{trained}"}:
            table.drop_index(name)

    def nearest(self, vector: Vectors, limit: int, without: Collection[int] = ()) -> Rows:
        """Best first, from any video but those in `without`."""
        with self._explained("read"):
            if (table := self._latest()) is None:
                return Rows(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0, np.float32))
            query = table.search(vector).distance_type("dot").select([*COLUMNS, "_distance"]).limit(limit)
            query = query.nprobes(PROBES).refine_factor(1)
            if without:
                query = query.where(f"video NOT IN ({', '.join(f'{video:d}' for video in without)})", prefilter=True)
            found = query.to_arrow()
        videos, starts, ends, distances = (found[name].to_numpy() for name in [*COLUMNS, "_distance"])
        return Rows(videos, starts, ends, 1 - distances)

    def of_video(self, video: int, width: int) -> Scan:
        """All of one video's rows, in order of time."""
        with self._explained("read"):
            found = self._latest().search().where(f"video = {video:d}").limit(None).to_arrow().sort_by("start_time")
        vectors = found["vector"].combine_chunks().flatten().to_numpy().reshape(-1, width).astype(np.float32)
        return Scan(found["start_time"].to_numpy(), found["end_time"].to_numpy(), vectors)
