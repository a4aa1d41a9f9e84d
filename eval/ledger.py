"""An evaluation's folder: what it was begun with, and each result as soon as it is known."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.eval.digests import Digests
from parallelvlm.eval.model_files import model_files
from parallelvlm.eval.sets.sample import Sample
from parallelvlm.models.hub import Repository
from parallelvlm.storage import (
    append_json,
    check_fields,
    check_settings,
    quick_digest,
    read_json_lines,
    read_record,
    reading,
    write_json,
)

FORMAT_VERSION = 1
OUTPUTS = ("summary.json", "samples.jsonl", "table.md", "plots.png", "captions.jsonl")
REPAIR = "restore it, or give another --out"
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


class Version(NamedTuple):
    """Of a video. Both are None if it cannot be read."""

    video_digest: str | None  # all that a line with no `video_sha256` has
    video_sha256: str | None


def questions_digest(samples: Sequence[Sample]) -> str:
    described = [(each.video, each.prompt, each.options, each.answer, *(each.span or ())) for each in samples]
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


def _check_answer(line: Record) -> None:
    check_fields(line, {} if line["error"] else ANSWER_FIELDS)


class Ledger:
    """Each process appends to a file of its own, and every process reads them all."""

    def __init__(self, out: Path, samples: Sequence[Sample], process: int) -> None:
        self._out, self._folder, self._samples = out, out / "ledger", samples
        self._path, self._digests = self._folder / "settings.json", Digests(self._folder, process)
        self._begun = read_record(self._path, FORMAT_VERSION, REPAIR)
        self._settings: Record = {}
        self._videos: dict[Path, Version] = {}
        if not self._begun and any(self._folder.glob("*.jsonl")):
            raise ParallelVLMError(f"{self._path} is missing, so the results beside it cannot be used; {REPAIR}")
        if not self._begun and (taken := [name for name in OUTPUTS if (out / name).exists()]):
            raise OptionError(f"{out} has a {taken[0]} that would be overwritten; give another --out")

    def resume(self, settings: Record, models: Mapping[str, Repository], plain: Callable[[], Sequence[Sample]]) -> None:
        """Refuses other settings, questions or models than the folder was begun with.

        `models` are by the names of their settings. `plain` is for `_misread`.
        """
        has_digests = "model_files" in self._begun
        free = {"questions", *(models if has_digests else ())}  # a model is known by its files, and so may move
        fixed = {name: value for name, value in settings.items() if name not in free}
        check_settings(self._folder, self._begun, fixed, "give the same options, or another --out")
        misread = {}
        if self._begun and self._begun.get("questions") != settings["questions"]:
            misread = self._misread([] if has_digests else plain())
        files = {role: model_files(source) for role, source in models.items()}
        digests = {role: dict(zip(own, self._digests.of([*own.values()]), strict=True)) for role, own in files.items()}
        with reading(self._path, REPAIR):
            if has_digests:
                self._check_models(models, digests)
            adopted = misread | dict(self._begun.get("adopted_videos", {}))
        self._settings = {"format_version": FORMAT_VERSION} | settings | {"model_files": digests}
        if self._begun:
            self._migrate(adopted, [] if has_digests else [path for own in files.values() for path in own.values()])

    def _check_models(self, models: Mapping[str, Repository], digests: Mapping[str, Mapping[str, str | None]]) -> None:
        for role, source in models.items():
            now, then = digests[role], self._begun["model_files"].get(role, {})
            if changed := [name for name in {**now, **then} if now.get(name) != then.get(name)]:
                raise ParallelVLMError(
                    f"{source.name} is not the {role.replace('_', ' ')} that {self._out} was begun with: it differs in"
                    f" {', '.join(changed[:3])}{' and more' * (len(changed) > 3)}; restore it, or give another --out"
                )

    def _misread(self, plain: Sequence[Sample]) -> dict[str, str]:
        """A folder with no digests was begun from a set's `plain` columns. Which samples do the others change?"""
        if not plain or self._begun.get("questions") != questions_digest(plain):
            raise ParallelVLMError(
                f"{self._folder} was begun with other questions; give the same set, or another --out"
            )
        asked = [(sample.video, sample.prompt, sample.span) for sample in plain]
        return {
            str(number): ASK_AGAIN
            for number, sample in enumerate(self._samples)
            if asked[number : number + 1] != [(sample.video, sample.prompt, sample.span)]
        }

    def _migrate(self, adopted: dict[str, str], unchecked: list[Path]) -> None:
        """Results that have no digests are taken to be of the files as they are now, and held to those from here on.

        `adopted` has the SHA-256 of the video of each sample that has such a result, and `unchecked` the models' files.
        """
        lines = [line for line in self._lines() if "video_sha256" not in line and not line["error"]]
        lines = [line for line in lines if str(line["sample"]) not in adopted]
        self._read_videos(line["sample"] for line in lines)
        for line in lines:
            version = self.video(line["sample"])
            if version.video_sha256 and version.video_digest == line["video_digest"]:
                adopted[str(line["sample"])] = version.video_sha256
                unchecked.append(self._samples[line["sample"]].path)
        begun = self._path.stat().st_mtime
        if newer := [path for path in dict.fromkeys(unchecked) if path.stat().st_mtime > begun]:
            names = ", ".join(map(str, newer[:3])) + " and more" * (len(newer) > 3)
            problem = f"{self._out} has no record of what was in {names}, written since it was begun"
            warnings.warn(
                f"{problem}; its answers are kept, so give another --out if the content changed", stacklevel=1
            )
        added = {name: self._settings[name] for name in ("questions", "model_files")}
        migrated = self._begun | added | ({"adopted_videos": adopted} if adopted else {})
        if migrated != self._begun:
            write_json(self._path, migrated)
            self._begun = migrated

    def _lines(self) -> Iterator[Record]:
        for path in sorted(self._folder.glob("*.jsonl")):
            lines = read_json_lines(path, FIELDS, "have those questions asked again", _check_answer)
            yield from (line for line in lines if 0 <= line["sample"] < len(self._samples))

    def _read_videos(self, samples: Iterable[int]) -> None:
        paths = sorted({self._samples[sample].path for sample in samples} - self._videos.keys())
        for path, digest in zip(paths, self._digests.of(paths), strict=True):
            self._videos[path] = Version(quick_digest(path), digest)

    def video(self, sample: int) -> Version:
        """A sample's video, as it was when this process first asked."""
        if (path := self._samples[sample].path) not in self._videos:
            self._read_videos([sample])
        return self._videos[path]

    def read(self, samples: Iterable[int]) -> Results:
        """The last answer, or else the last failure. It lapses when its video changes, but not when that is deleted."""
        wanted, adopted = set(samples), self._begun.get("adopted_videos", {})
        lines = [line for line in self._lines() if line["sample"] in wanted]
        self._read_videos(line["sample"] for line in lines)
        results: Results = {}
        for line in lines:
            sample, method = line.pop("sample"), line.pop("method")
            then, now = (
                Version(line.pop("video_digest"), line.pop("video_sha256", adopted.get(str(sample)))),
                self.video(sample),
            )
            current = then.video_sha256 != ASK_AGAIN and (now == then or now.video_sha256 is None)
            answered = (sample, method) in results and not results[sample, method]["error"]
            if current and not (answered and line["error"]):
                results[sample, method] = line
        return results

    def read_all(self, count: int, methods: Sequence[str]) -> Results:
        """Of the first `count` samples, once every process has finished."""
        self._digests.reload()
        results = self.read(range(count))
        for number, sample in enumerate(self._samples[:count]):
            if any((number, method) not in results for method in methods):
                raise ParallelVLMError(
                    f"{sample.path} or {self._folder} changed during the run; run the same command again"
                )
        return results

    def add(self, process: int, sample: int, method: str, result: Record) -> None:
        if not self._begun:  # not before, so that a run which never started leaves no settings to match
            write_json(self._path, self._settings)
            self._begun = self._settings
        line = {"sample": sample, "method": method} | self.video(sample)._asdict() | result
        append_json(self._folder / f"{process}.jsonl", line)
