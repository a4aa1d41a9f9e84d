"""How much more memory this process may take. A container or a systemd service often has less than its host."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from parallelvlm.system.cores import control_groups


class Names(NamedTuple):
    """What a version of control groups calls its files, and the entries of its memory.stat."""

    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]
    mapped: str


VERSIONS = (
    # Past memory.high a process is slowed to a crawl, and past memory.max it is killed.
    Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"), "file_mapped"),
    Names(
        ("memory.limit_in_bytes", "hierarchical_memory_limit"),  # the second is of parents that may be out of sight
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
        "total_mapped_file",
    ),
)


def _figures(group: Path, names: Names) -> dict[str, int]:
    """A control group's figures, in bytes. One that it does not have, or that says "max", is left out."""
    figures = {}
    with suppress(OSError, ValueError):
        entries = map(str.split, (group / "memory.stat").read_text().splitlines())
        figures = {name: int(value) for name, value in entries}
    for name in (*names.limits, names.usage):
        with suppress(OSError, ValueError):
            figures[name] = int((group / name).read_text())
    return figures


def _room_in(group: Path) -> Iterator[int]:
    """What each of a group's limits leaves. Cached files are free, except mapped ones, which may be our weights."""
    for names in VERSIONS:
        figures = _figures(group, names)
        if limits := [figures[name] for name in names.limits if name in figures]:
            used = figures.get(names.usage) or psutil.Process().memory_info().rss
            reclaimable = sum(figures.get(name, 0) for name in names.cached) - figures.get(names.mapped, 0)
            yield min(limits) - used + max(reclaimable, 0)


def free_host_bytes() -> int:
    rooms = [room for group in control_groups("memory") for room in _room_in(group)]
    return max(min([int(psutil.virtual_memory().available), *rooms]), 0)
