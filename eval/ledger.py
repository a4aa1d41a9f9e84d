"""An evaluation's folder: what it was begun with, and each result as soon as it is known."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import NoneType
from typing import Any

from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.eval.sets.sample import Sample
from parallelvlm.models.hub import Repository
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.resuming.digests import Digests, VideoVersion
from parallelvlm.resuming.record import RunRecord, exclusive
from parallelvlm.system.storage import append_json, check_fields, read_json_lines, reading

FORMAT_VERSION = 1
OUTPUTS = ("summary.json", "samples.jsonl", "table.md", "plots.png", "captions.jsonl")
FOLDER = "ledger"
OTHERWISE = "give another --out"
REPAIR = f"restore it, or {OTHERWISE}"
FIELDS: dict[str, Any] = {"sample": int, "method": str, "video_digest": (str, NoneType), "error": (str, NoneType)}
ANSWER_FIELDS: dict[str, Any] = {
    "text": str,
    "token_ids": list,
    "gaps": list,
    "decoded_tokens": int,
    "passes": int,
    "first_token_seconds": (int, float, NoneType),
    "decode_seconds": (int, float),
}
ASK_AGAIN = "ask again"  # in place of a video's SHA-256
Record = dict[str, Any]
Results = dict[tuple[int, str], Record]  # by sample and method


def lock(out: Path) -> AbstractContextManager[None]:
    return exclusive(out / FOLDER, out)


def questions_digest(samples: Sequence[Sample]) -> str:
    described = [(each.video, each.prompt, each.options, each.answer, *(each.stretch or ())) for each in samples]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


def _check_answer(line: Record) -> None:
    check_fields(line, {} if line["error"] else ANSWER_FIELDS)


class Ledger:
    """Each process appends to a file of its own, and every process reads them all."""

    def __init__(self, out: Path, samples: Sequence[Sample], process: int, speech: SpeechOptions) -> None:
        self._folder, self._samples, self._speech = out / FOLDER, samples, speech
        self._digests = Digests(self._folder, process)
        self.record = RunRecord(self._folder, out, FORMAT_VERSION, self._digests, OTHERWISE)
        self._settings: Record = {}
        if not self.record.begun and any(self._folder.glob("*.jsonl")):
            raise ParallelVLMError(f"{self.record.path} is missing, so the results beside it cannot be used; {REPAIR}")
        if not self.record.begun and (taken := [name for name in OUTPUTS if (out / name).exists()]):
            raise OptionError(f"{out} has a {taken[0]} that would be overwritten; {OTHERWISE}")

    def resume(self, settings: Record, models: Mapping[str, Repository], plain: Callable[[], Sequence[Sample]]) -> None:
        """Refuses other settings, questions or models than the folder was begun with.

        `models` are by the names of their settings. `plain` is for `_misread`.
        """
        self._settings = settings
        self.record.check({name: value for name, value in settings.items() if name != "questions"}, models)
        if not (begun := self.record.begun):
            return
        misread = {}
        if begun.get("questions") != settings["questions"]:
            misread = self._misread([] if self.record.has_digests else plain())
        with reading(self.record.path, REPAIR):
            adopted = misread | dict(begun.get("adopted_videos", {}))
        self._migrate(adopted)

    def _misread(self, plain: Sequence[Sample]) -> dict[str, str]:
        """A folder with no digests was begun from a set's `plain` columns. Which samples do the others change?"""
        if not plain or self.record.begun.get("questions") != questions_digest(plain):
            raise ParallelVLMError(
                f"{self._folder} was begun with other questions; give the same set, or another --out"
            )
        asked = [(sample.video, sample.prompt, sample.stretch) for sample in plain]
        return {
            str(number): ASK_AGAIN
            for number, sample in enumerate(self._samples)
            if asked[number : number + 1] != [(sample.video, sample.prompt, sample.stretch)]
        }

    def _migrate(self, adopted: dict[str, str]) -> None:
        """Results that have no digests are taken to be of the files as they are now, and held to those from here on.

        `adopted` has the SHA-256 of the video of each sample that has such a result.
        """
        lines = [line for line in self._lines() if "video_sha256" not in line and not line["error"]]
        lines = [line for line in lines if str(line["sample"]) not in adopted]
        self._read_videos(line["sample"] for line in lines)
        unchecked = []
        for line in lines:
            version = self.video(line["sample"])
            if version.video_sha256 and version.video_digest == line["video_digest"]:
                adopted[str(line["sample"])] = version.video_sha256
                unchecked.append(self._samples[line["sample"]].path)
        self.record.warn_of_adopted(unchecked)
        self.record.write({"questions": self._settings["questions"]} | ({"adopted_videos": adopted} if adopted else {}))

    def _lines(self) -> Iterator[Record]:
        for path in sorted(self._folder.glob("*.jsonl")):
            lines = read_json_lines(path, FIELDS, "have those questions asked again", _check_answer)
            yield from (line for line in lines if 0 <= line["sample"] < len(self._samples))

    def _read_videos(self, samples: Iterable[int]) -> None:
        self._digests.read_videos(self._samples[sample].path for sample in samples)

    def video(self, sample: int) -> VideoVersion:
        """A sample's video, as it was when this process first asked."""
        return self._digests.video(self._samples[sample].path)

    def _subtitles(self, sample: int) -> str | None:
        own = self._samples[sample]
        return self._digests.subtitles(own.path, own.speech(self._speech))

    def version(self, sample: int) -> Record:
        """What a result says of the files that it is from."""
        subtitles = self._subtitles(sample)
        return self.video(sample)._asdict() | ({"subtitles_sha256": subtitles} if subtitles else {})

    def read(self, samples: Iterable[int]) -> Results:
        """The last answer, or else the last failure. It lapses when its files change, unless the video is deleted."""
        wanted, adopted = set(samples), self.record.begun.get("adopted_videos", {})
        lines = [line for line in self._lines() if line["sample"] in wanted]
        self._read_videos(line["sample"] for line in lines)
        results: Results = {}
        for line in lines:
            sample, method = line.pop("sample"), line.pop("method")
            then = VideoVersion(line.pop("video_digest"), line.pop("video_sha256", adopted.get(str(sample))))
            now = self.video(sample)
            is_same = line.pop("subtitles_sha256", None) == self._subtitles(sample) and now == then
            current = then.video_sha256 != ASK_AGAIN and (is_same or now.video_sha256 is None)
            answered = (sample, method) in results and not results[sample, method]["error"]
            if current and not (answered and line["error"]):
                results[sample, method] = line
        return results

    def read_all(self, count: int, methods: Sequence[str]) -> Results:
        """The results of the first `count` samples, once every process has finished."""
        self._digests.reload()
        results = self.read(range(count))
        for number, sample in enumerate(self._samples[:count]):
            if any((number, method) not in results for method in methods):
                raise ParallelVLMError(
                    f"{sample.path} or {self._folder} changed during the run; run the same command again"
                )
        return results

    def add(self, process: int, sample: int, method: str, result: Record) -> None:
        if not self.record.begun:  # not before, so that a run which never started leaves no settings to match
            self.record.write(self._settings)
        line = {"sample": sample, "method": method} | self.version(sample) | result
        append_json(self._folder / f"{process}.jsonl", line)
