"""Events as they are stored and sent: a JSON object each, and perhaps a picture. docs/formats.md has the format."""

import io
import json
import re
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from PIL import Image

from parallelvlm.errors import OptionError
from parallelvlm.live.events import Event
from parallelvlm.live.window import Window
from parallelvlm.system.storage import write_bytes, writing

FORMAT_VERSION = 1
OPENING = b'{"source": '  # of every line
JPEG_QUALITY = 90
LONGEST_STEM = 40


def _received(window: Window) -> datetime:
    return datetime.fromtimestamp(time.time() - (time.monotonic() - window.arrival), timezone.utc)


def as_record(source: str, event: Event, window: Window, **more: str | None) -> dict[str, Any]:
    received = _received(window).isoformat(timespec="milliseconds")
    given = {name: value for name, value in more.items() if value is not None}
    return {"source": source, **event._asdict(), "received": received, **given, "format_version": FORMAT_VERSION}


def check_event_file(path: Path) -> None:
    """Makes it if it is missing. A file with anything else in it is refused, and one that a kill tore is not."""
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a regular file; --json prints the same lines")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            first = file.readline(1 << 16).removeprefix(b"\xef\xbb\xbf").strip(b"\0 \r\n")
    if not (OPENING.startswith(first[: len(OPENING)]) or _is_event(first)):
        raise OptionError(f"{path} holds something other than events; give another file")


def _is_event(line: bytes) -> bool:
    """Whether a line is an event, even after another tool has rewritten it."""
    try:
        return {"source", *Event._fields} <= set(json.loads(line).keys())
    except (ValueError, AttributeError):
        return False


def save_snapshot(folder: Path, number: int, source: str, window: Window) -> Path:
    """The window's newest picture. `number` is the source's, since two names may have the same letters."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", source.rpartition("://")[2]).strip("-")[-LONGEST_STEM:]
    path = folder / f"{_received(window):%Y%m%dT%H%M%S.%f}Z-{number}-{stem}.jpg"
    Image.fromarray(window.video.frames[-1]).save(data := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    write_bytes(path, data.getvalue())
    return path
