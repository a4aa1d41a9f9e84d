"""How many cores this process may keep busy. A container often sees all of its host's, and has a quota of a few."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PROCESS = Path("/proc/self")
QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # in cgroup v2, and in v1


def _lines(name: str) -> list[str]:
    with suppress(OSError):  # only Linux has these files
        return os.fsdecode((PROCESS / name).read_bytes()).removesuffix("\n").split("\n")
    return []


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _mounts() -> Iterator[tuple[list[str], Path, Path]]:
    """Each mounted hierarchy's controllers, the group at its top, and its folder. Version 2's controller is ""."""
    for line in _lines("mountinfo"):
        if mount := re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)", line):
            top, folder, is_version_2, options = mount.groups()
            yield [""] if is_version_2 else options.split(","), _unescaped(top), _unescaped(folder)


def control_groups(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it, in either version. All their limits hold."""
    memberships = (line.split(":", 2) for line in _lines("cgroup") if line)
    groups = {name: Path(group) for _, names, group in memberships for name in names.split(",")}
    folders = []
    for controllers, top, folder in _mounts():
        for name in {controller, ""}.intersection(controllers, groups):
            # A container is shown its own group at the top, whatever name that has outside.
            own = groups[name].relative_to(top) if groups[name].is_relative_to(top) else Path()
            folders += [folder / group for group in (own, *own.parents)]
    return folders


def _quotas() -> Iterator[float]:
    """The CPU quota of each control group, in cores."""
    for folder in control_groups("cpu"):
        for names in QUOTA_FILES:
            with suppress(OSError, ValueError):  # it is of the other version, or says "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


@cache
def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas())])
