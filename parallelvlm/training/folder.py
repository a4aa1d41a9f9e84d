"""A training run's output folder: its record of settings, and the videos that it was given."""

import json
from pathlib import Path
from typing import Any

from parallelvlm.errors import OptionError, ParallelVLMError

FORMAT_VERSION = 1
NOT_VIDEOS = {".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".srt", ".vtt", ".safetensors", ".partial"}


def list_videos(folder: Path) -> list[str]:
    """Every file below the folder that might be a video: extensions are often wrong, so the reader decides."""
    if not folder.is_dir():
        raise OptionError(f"{folder} is not a folder")
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    shown = (path for path in files if not any(part.startswith(".") for part in path.parts))
    if not (videos := sorted(path.as_posix() for path in shown if path.suffix.lower() not in NOT_VIDEOS)):
        raise OptionError(f"{folder} has no videos")
    return videos


def check_record(path: Path, settings: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Refuses to go on with work that was begun under other settings. Returns the record, if there is one."""
    if not path.exists():
        return {}
    try:
        recorded = json.loads(path.read_text())
    except ValueError as error:
        raise ParallelVLMError(f"{path} is damaged; {remedy}") from error
    if recorded.get("format_version") != FORMAT_VERSION:
        raise ParallelVLMError(
            f"{path} has format {recorded.get('format_version')}; this release reads {FORMAT_VERSION}"
        )
    for name, value in settings.items():
        if recorded.get(name) != value:
            raise ParallelVLMError(f"{path.parent} was begun with {name}={recorded.get(name)}, not {value}; {remedy}")
    return dict(recorded)
