"""Work that is kept on disk. Neither a kill nor a full disk can tear a write: it leaves the old file or the new one."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from parallelvlm.errors import ParallelVLMError, first_line, memory_advice, system_reason

CHECKSUM = "crc32"  # in a tensor file's metadata


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        remedy = "free some space or make it writable, and run the same command again"
        raise ParallelVLMError(f"cannot write {path}: {system_reason(error)}; {remedy}") from error


@contextmanager
def reading(path: Path, repair: str) -> Iterator[None]:
    """Around code that takes a stored file apart. Whatever it trips over is damage; `repair` says what to do then."""
    try:
        with memory_advice(f"reading {path}", "free some, and run the same command again"):  # the file is sound
            yield
    except OSError as error:
        raise ParallelVLMError(f"cannot read {path}: {system_reason(error)}; make it readable, or {repair}") from error
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        if isinstance(error, ParallelVLMError):  # an OptionError is a ValueError too
            raise
        problem = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)[:120]
        raise ParallelVLMError(f"{path} is damaged ({problem}); {repair}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            mode = partial.stat().st_mode  # as the umask has it; safetensors would make the file private
            yield partial
            with partial.open("ab") as file:
                os.fsync(file.fileno())  # a network disk may say only now that it is full
            partial.chmod(mode)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path, repair: str) -> dict[str, Any]:
    with reading(path, repair):
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise TypeError("it is not a JSON object")
    return value


def append_json(path: Path, value: object) -> None:
    """Appends a line of JSON Lines. It first ends any line that a kill or a full disk tore."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            lead = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(lead + json.dumps(value).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def check_fields(record: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    """Checks a record's fields by their types. Call it inside `reading`."""
    for name, kind in fields.items():
        if not isinstance(record[name], kind):
            raise TypeError(f"its {name} is {record[name]!r:.40}")


def read_json_lines(
    path: Path, fields: Mapping[str, Any], outcome: str, check: Callable[[dict[str, Any]], object] = bool
) -> Iterator[dict[str, Any]]:
    """What `append_json` wrote, less any torn lines. Each has `fields`, in that order. Deleting one has `outcome`."""
    opening = f'{{"{next(iter(fields))}": '.encode()
    with reading(path, f"delete it to {outcome}"):
        lines = path.read_bytes().splitlines()
    for number, line in enumerate(lines, 1):
        with reading(path, f"delete its line {number}, or the whole file, to {outcome}"):
            try:
                record = json.loads(line)
            except ValueError:
                if opening.startswith(line.strip(b"\0 ")[: len(opening)]):  # a power cut leaves zeros
                    continue
                raise ValueError("it is not JSON") from None
            check_fields(record, fields)
            check(record)
        yield record


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], checksum: bool = False) -> None:
    whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        save_file(whole, partial, metadata | ({CHECKSUM: _checksum(whole)} if checksum else {}))


def read_tensors(path: Path, version: int, verify: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which are mapped, and the metadata. Call it inside `reading`."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        _check_version(path, int(metadata["format_version"]), version)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
    if verify and CHECKSUM in metadata and metadata[CHECKSUM] != _checksum(tensors):
        raise ValueError("its checksum does not match")
    return tensors, metadata


def _check_version(path: Path, found: int, version: int) -> None:
    if not 1 <= found <= version:
        raise ParallelVLMError(f"{path} has format {found}, and this release reads {version}; upgrade parallelvlm")


def read_record(path: Path, version: int, repair: str) -> dict[str, Any]:
    """The settings that some work was begun with, in `version` or an older format. They are empty for new work."""
    with reading(path, repair):
        if not path.exists():
            return {}
        recorded = read_json(path, repair)
        _check_version(path, int(recorded["format_version"]), version)
    return recorded


def check_settings(folder: Path, recorded: Mapping[str, Any], settings: Mapping[str, Any], remedy: str) -> None:
    """Refuses to go on with work that was begun under other settings."""
    for name, value in settings.items():
        if recorded and recorded.get(name) != value:
            raise ParallelVLMError(f"{folder} was begun with {name}={recorded.get(name)}, not {value}; {remedy}")
