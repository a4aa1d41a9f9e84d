"""The kernels' threads, which are PyTorch's. They spin between calls, unless another process wants the cores too.

Spinning saves a tenth of a step. But a thread that spins for a partner which has lost its core holds the very core
that the partner needs, and two such processes leave each other a tenth of their speed.
"""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

SCHEDULER_STATS = Path("/proc/thread-self/schedstat")  # nanoseconds run, nanoseconds spent waiting for a core, turns
WINDOW_SECONDS = 0.05
CROWDED = 0.15  # of its time that a thread has waited for a core
PASSIVE_SECONDS = 0.5  # after the last crowded window


class PassiveWait:
    """Makes OpenMP's threads sleep where they would spin, for a while.

    GNU OpenMP reads its wait policy only when it is loaded. But it also stops spinning whenever it has more threads
    than there are cores, so a team that is started and then left asleep switches the policy.
    """

    def __init__(self) -> None:
        self._until, self._lock = 0.0, threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._lock.locked()

    def renew(self) -> None:
        self._until = time.monotonic() + PASSIVE_SECONDS
        if self._lock.acquire(blocking=False):
            threading.Thread(target=self._keep_idle_team, name="idle OpenMP team", daemon=True).start()

    def _keep_idle_team(self) -> None:
        """The team ends with this thread."""
        try:
            openmp = ctypes.CDLL(torch._C.__file__)
            openmp.GOMP_parallel(openmp.omp_get_thread_num, None, len(os.sched_getaffinity(0)) + 1, 0)  # a no-op
            while (left := self._until - time.monotonic()) > 0:
                time.sleep(left)
        finally:
            self._lock.release()


class CoreWatch(threading.local):
    """Whether the calling thread has lately had to wait for a core."""

    def __init__(self) -> None:
        self._due, self._ran, self._waited = 0.0, 0, 0

    def is_crowded(self) -> bool:
        if (now := time.monotonic()) < self._due:
            return False
        self._due, ran_before, waited_before = now + WINDOW_SECONDS, self._ran, self._waited
        with suppress(OSError):
            self._ran, self._waited, _ = map(int, SCHEDULER_STATS.read_bytes().split())
        ran, waited = self._ran - ran_before, self._waited - waited_before
        return waited > CROWDED * (ran + waited)


passive, _watch = PassiveWait(), CoreWatch()


def team_size() -> int:
    """The number of threads for a kernel that is about to run."""
    threads = torch.get_num_threads()
    if threads > 1 and sys.platform == "linux" and _watch.is_crowded():
        passive.renew()
    return threads
