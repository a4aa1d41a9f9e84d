"""The videos in a folder. This module imports nothing slow."""

from pathlib import Path

from parallelvlm.errors import OptionError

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
