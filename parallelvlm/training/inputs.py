"""The model and the videos that a run's stored work was made from, by their SHA-256.

Work that has no such record is taken to be of the files as they are now, and is held to those from then on.
"""

from collections.abc import Mapping
from pathlib import Path

from parallelvlm.errors import ParallelVLMError
from parallelvlm.models.loading import Checkpoint
from parallelvlm.resuming.digests import Digests
from parallelvlm.resuming.model_files import models_of
from parallelvlm.resuming.record import RunRecord
from parallelvlm.system.storage import reading, write_text
from parallelvlm.training.records import recorded_state

FORMAT_VERSION = 1
FOLDER = "inputs"  # in a run's data, and in its state


def check_model(checkpoint: Checkpoint, data: Path, state: Path, process: int) -> None:
    """A fine-tuned model often has the same embedding and head, which are all that its signature shows."""
    digests = Digests(data / FOLDER, process)
    records = {
        folder: RunRecord(folder / FOLDER, folder, FORMAT_VERSION, digests, f"delete {folder} to have it made again")
        for folder in (data, state)
    }
    if not recorded_state(state):  # no weights have been trained yet
        records[state].begun = {}
    for record in records.values():
        record.check({}, models_of(checkpoint))
    if process == 0:
        for record in records.values():
            record.write({})


class SceneVideos:
    """Each shard has a file with the SHA-256 of its video. Only the videos that are used are ever hashed."""

    def __init__(self, data: Path, process: int) -> None:
        self._folder = data / FOLDER
        self._digests = Digests(self._folder, process)

    def _file(self, shard: Path) -> Path:
        return self._folder / f"{shard.stem}.sha256"

    def record(self, shard: Path, video: Path) -> None:
        """Call it before the video is decoded, so that a shard never passes for one of later bytes."""
        if digest := self._digests.of([video])[0]:
            write_text(self._file(shard), digest)

    def check(self, videos: Mapping[Path, Path]) -> None:
        """Refuses a stored shard whose video has changed. `videos` are by their shards."""
        digests = self._digests.by_name({str(video): video for video in videos.values()})
        for shard, video in videos.items():
            if not (now := digests[str(video)]):
                continue
            if not (file := self._file(shard)).exists():
                write_text(file, now)
            with reading(file, "delete it"):
                then = file.read_text()
            if then != now:
                remedy = "restore it, or delete that file to have the scene answered again"
                raise ParallelVLMError(f"{video} has changed since {shard} was made from it; {remedy}")
