"""How many cores this process may keep busy. A container often sees all of its host's, and has a quota of a few."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # by controller: cgroup v2, and v1


def _quotas() -> Iterator[float]:
    """In cores: that of this process's control group, and of each above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in QUOTA_FILES.keys() & controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (CGROUPS / controller / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # a container sees only its own group, and "max" is no quota
                    words = " ".join((folder / name).read_text() for name in QUOTA_FILES[controller])
                    quota, period = map(int, words.split())
                    if quota > 0:
                        yield quota / period


@cache
def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas())])
