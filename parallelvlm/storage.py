"""Work that is kept on disk. A kill cannot tear a write: it leaves the old file or the new one."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from parallelvlm.errors import ParallelVLMError


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask has it; safetensors would make the file private
        yield partial
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with _replacing(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)


def write_text(path: Path, text: str) -> None:
    with _replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def check_record(path: Path, version: int, settings: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Refuses to go on with work that was begun under other settings. Returns the record, if there is one."""
    if not path.exists():
        return {}
    try:
        recorded = json.loads(path.read_text())
    except ValueError as error:
        raise ParallelVLMError(f"{path} is damaged; {remedy}") from error
    if recorded.get("format_version") != version:
        raise ParallelVLMError(f"{path} has format {recorded.get('format_version')}; this release reads {version}")
    for name, value in settings.items():
        if recorded.get(name) != value:
            raise ParallelVLMError(f"{path.parent} was begun with {name}={recorded.get(name)}, not {value}; {remedy}")
    return dict(recorded)
