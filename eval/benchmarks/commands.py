"""The wait for the first token of `ask`, timed as a whole command: by itself, and twice through a server."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from parallelvlm import ParallelVLMError
from parallelvlm.eval.benchmarks import servers
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.models.loading import choose_device
from parallelvlm.options import QUESTION

HEADER = ("command", "first token, s", "sooner", "total, s", "end to end")
OTHER_QUESTION = "What happens in this video?"
LOCAL, FIRST, SECOND = "`ask`", "`ask --server`, about a new video", "`ask --server`, about that video again"


class Timed(NamedTuple):
    first_seconds: float
    total_seconds: float
    output: bytes


def timed(arguments: Sequence[str]) -> Timed:
    command = [sys.executable, "-m", "parallelvlm", "ask", *arguments]
    environment = os.environ | {"PARALLELVLM_SERVER": ""}
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, bufsize=0
    ) as process:
        assert process.stdout
        opening, first = process.stdout.read(1), time.perf_counter() - began
        rest, said = process.communicate()
    if process.returncode:
        raise ParallelVLMError(f"ask failed: {said.decode(errors='replace').strip().splitlines()[-1]}")
    return Timed(first, time.perf_counter() - began, opening + rest)


def run(arguments: argparse.Namespace) -> Report:
    runs: dict[str, list[Timed]] = {LOCAL: [], FIRST: [], SECOND: []}
    length = f"--max-new-tokens={arguments.max_new_tokens}"
    with servers.running([*servers.PARALLELVLM, "--model", arguments.model]) as client:
        for video in arguments.videos:
            runs[LOCAL].append(timed([length, f"--model={arguments.model}", "--", video, QUESTION]))
            for name, question in ((FIRST, OTHER_QUESTION), (SECOND, QUESTION)):
                runs[name].append(timed([length, f"--server={client.base_url}", "--", video, question]))
    first = {name: median(run.first_seconds for run in own) for name, own in runs.items()}
    total = {name: median(run.total_seconds for run in own) for name, own in runs.items()}
    rows = [
        [
            name,
            f"{first[name]:.2f}",
            f"{first[LOCAL] / first[name]:.1f}x",
            f"{total[name]:.1f}",
            f"{total[LOCAL] / total[name]:.1f}x",
        ]
        for name in runs
    ]
    equal = sum(one.output == other.output for one, other in zip(runs[LOCAL], runs[SECOND], strict=True))
    remark = f"The first and the last row printed the same answer for {equal} of {len(arguments.videos)} videos."
    return Report(choose_device("auto"), [Table.of(HEADER, rows), remark])
