"""Throughput and latency over HTTP on fresh videos, beside `transformers serve` and the engine with no server."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.eval.benchmarks import harness, servers
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.method_names import method_names
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.options import QUESTION
from parallelvlm.stream import StreamGroup

CLIP_FRAMES = 32  # at one a second
RATES = ("requests/min", "tokens/s", "throughput")
HEADER = ("clients", "method", *RATES, "median, s", "99th percentile, s", "prompt", "answer")


class RequestCost(NamedTuple):
    seconds: float  # since its round began
    prompt_tokens: int
    new_tokens: int


Round = Callable[[Sequence[Path]], list[RequestCost]]  # asks about all of these videos at once


def over_http(method: str, files_url: str, arguments: argparse.Namespace, cleanup: ExitStack) -> Round:
    model, frames = arguments.model, arguments.num_frames
    if method == "transformers":
        command = [*servers.TRANSFORMERS, model, "--dtype", arguments.stock_dtype]
        command += ["--chat-template-kwargs", json.dumps({"num_frames": frames})]
    else:
        command = [*servers.PARALLELVLM, "--model", model, "--precision", method, "--num-frames", str(frames)]
    client = cleanup.enter_context(servers.running(command))

    def ask(began: float, video: Path) -> RequestCost:
        body = servers.request_body(model, f"{files_url}/{video.name}", arguments.max_new_tokens)
        response = client.post("/v1/chat/completions", json=body)
        if not response.is_success:
            raise ParallelVLMError(f"{method} answered with status {response.status_code}: {response.text}")
        usage = response.json()["usage"]
        return RequestCost(time.perf_counter() - began, usage["prompt_tokens"], usage["completion_tokens"])

    def ask_all(videos: Sequence[Path]) -> list[RequestCost]:
        with ThreadPoolExecutor(len(videos)) as threads:
            return list(threads.map(partial(ask, time.perf_counter()), videos))

    return ask_all


def in_process(decoder: VideoSpecDecoder, arguments: argparse.Namespace, videos: Sequence[Path]) -> list[RequestCost]:
    options = {"num_frames": arguments.num_frames, "max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    began = time.perf_counter()
    costs = []
    with StreamGroup() as streams:
        for video in videos:
            streams.add(decoder.stream(video, QUESTION, **options))
        while streams:
            for stats in [update.stream.answer.stats for update in streams.poll() if update.has_ended]:
                costs.append(RequestCost(time.perf_counter() - began, stats.prompt_tokens, stats.new_tokens))
    return costs


def rows(clients: int, results: Mapping[str, list[list[RequestCost]]]) -> Iterator[list[object]]:
    """The first method is the baseline. A round lasts as long as its slowest request."""
    baseline = 0.0
    for method, rounds in results.items():
        latencies, prompts, tokens = np.array(rounds).transpose(2, 0, 1)  # each is [rounds, clients]
        seconds = latencies.max(1).sum()
        baseline = baseline or seconds
        rates = [f"{60 * latencies.size / seconds:.2f}", f"{tokens.sum() / seconds:.1f}", f"{baseline / seconds:.2f}x"]
        waits = [f"{wait:.1f}" for wait in np.percentile(latencies, (50, 99))]
        yield [clients, method, *rates, *waits, f"{prompts.mean():.0f}", f"{tokens.mean():.0f}"]


def run(arguments: argparse.Namespace) -> Report:
    videos = harness.load_videos(arguments, num_frames=CLIP_FRAMES, max_pixels=640 * 360)
    pool = ModelPool(arguments.model, prefill_cache_mb=None)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        files_url = cleanup.enter_context(servers.file_server(folder))
        clips = servers.fresh_clips(videos, folder)
        warm_up = [next(clips)]
        methods: dict[str, Round] = {}
        for name in method_names(arguments.methods, arguments.method_choices):
            if drafter := {"engine-exact": "auto", "engine-fast": "auto-fast"}.get(name):
                methods[name] = partial(in_process, pool.decoder(drafter), arguments)
            else:
                methods[name] = over_http(name, files_url, arguments, cleanup)
            methods[name](warm_up)

        cells: list[list[object]] = []
        for clients in arguments.clients:
            rounds = [list(islice(clips, clients)) for _ in range(math.ceil(arguments.requests / clients))]
            cells += rows(clients, harness.take_turns(methods, rounds))
    return Report(pool.device, [Table.of(HEADER, cells)])
