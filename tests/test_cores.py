"""Threads keep within a container's CPU quota, and stop spinning while another process wants the cores."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

from parallelvlm import VideoSpecDecoder, cores
from parallelvlm.kernels.cpu import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's control groups and scheduler")
TASKS = Path("/proc/self/task")
V1 = "4:memory:/\n3:cpu,cpuacct:/docker/1"
# What /proc/self/cgroup says, the files under /sys/fs/cgroup, and how many of 16 cores that leaves.
GROUPS = {
    "a container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "part of a core": ("0::/", {"cpu.max": "50000 100000"}, 1),
    "two and a half": ("0::/", {"cpu.max": "250000 100000"}, 3),
    "more than there are": ("0::/", {"cpu.max": "6400000 100000"}, 16),
    "no quota": ("0::/", {"cpu.max": "max 100000"}, 16),
    "a parent's": ("0::/pod/own", {"pod/cpu.max": "400000 100000", "pod/own/cpu.max": "800000 100000"}, 4),
    "version 1": (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    "version 1, no quota": (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    "no files": ("0::/", {}, 16),
}


def write_groups(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.parametrize("case", GROUPS)
def test_the_quota_bounds_the_cores(tmp_path, monkeypatch, case):
    membership, files, wanted = GROUPS[case]
    write_groups(tmp_path, membership, files)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert cores.usable_cores.__wrapped__() == wanted


LOAD_UNDER_QUOTA = """
import pathlib, sys, torch
from parallelvlm import VideoSpecDecoder
from parallelvlm import cores
cores.CGROUPS, cores.MEMBERSHIP = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1], "membership")
torch.set_num_threads(4)  # as on a host with four cores
VideoSpecDecoder.from_pretrained(sys.argv[2], "none", device="cpu")
print(torch.get_num_threads())
"""


@pytest.mark.parametrize(("chosen", "wanted"), [({}, 1), ({"OMP_NUM_THREADS": "4"}, 4)])
def test_a_decoder_keeps_within_the_quota_unless_the_user_chose(tmp_path, smol, chosen, wanted):
    write_groups(tmp_path, *GROUPS["part of a core"][:2])
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | chosen
    command = [sys.executable, "-c", LOAD_UNDER_QUOTA, tmp_path, smol]
    assert int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout) == wanted


class Scheduler:
    """Stands in for the clock, and for Linux's account of a thread."""

    def __init__(self):
        self.ran = self.waited = 0

    def advance(self, ran, waited):
        self.ran, self.waited = self.ran + ran, self.waited + waited

    def monotonic(self):
        return self.ran + self.waited

    def read_bytes(self):
        return b"%d %d 7\n" % (self.ran * 1e9, self.waited * 1e9)


def test_the_cores_count_as_crowded_only_while_the_thread_waits_for_one(monkeypatch):
    scheduler, watch, seen = Scheduler(), threads.CoreWatch(), []
    monkeypatch.setattr(threads, "time", scheduler)
    monkeypatch.setattr(threads, "SCHEDULER_STATS", scheduler)
    for ran, waited in [(100, 1), (0.5, 0.5), (0.7, 0.3), (1, 0.02)]:
        scheduler.advance(ran, waited)
        seen.append(watch.is_crowded())
    assert seen == [False, True, True, False]


def test_a_system_that_keeps_no_account_is_never_crowded(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "SCHEDULER_STATS", tmp_path / "missing")
    assert not threads.CoreWatch().is_crowded()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_on_crowded_cores_an_idle_team_is_kept_and_the_tokens_are_the_same(smol, monkeypatch):
    decoder, video = VideoSpecDecoder.from_pretrained(smol, "none", device="cpu"), tiny.decoded_video(count=2)
    monkeypatch.setattr(threads, "_watch", SimpleNamespace(is_crowded=lambda: False))
    monkeypatch.setattr(threads, "passive", threads.PassiveWait())
    alone = decoder.generate(video, "Why?", max_new_tokens=8)
    if alone.stats.backend == "pytorch":
        pytest.skip("the CPU kernels are not built")
    assert not threads.passive.is_on

    # The team's keeper sleeps until the test lets it go, however long the answer takes.
    asleep, wake, clock, keepers, running = threading.Event(), threading.Event(), Scheduler(), [], []

    def sleep(seconds):
        keepers.append(threading.current_thread())
        running.append(set(TASKS.iterdir()))
        asleep.set()
        wake.wait()
        clock.advance(seconds, 0)

    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=clock.monotonic, sleep=sleep))
    monkeypatch.setattr(threads, "_watch", SimpleNamespace(is_crowded=lambda: True))
    before = set(TASKS.iterdir())
    try:
        crowded = decoder.generate(video, "Why?", max_new_tokens=8)
        assert threads.passive.is_on
        assert asleep.wait(60)
    finally:
        wake.set()
    keepers[0].join()
    assert len(running[0] - before) > len(os.sched_getaffinity(0))  # at which GNU OpenMP stops spinning
    assert (crowded.token_ids, len(keepers), threads.passive.is_on) == (alone.token_ids, 1, False)
