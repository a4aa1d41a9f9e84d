"""Tokens a second by the number of requests at once, and the longest pause while a video is encoded."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median

import torch

from parallelvlm import Answer, Progress, Video, VideoSpecDecoder
from parallelvlm.errors import OptionError
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models.loading import Checkpoint
from parallelvlm.options import QUESTION

QUESTIONS = (
    QUESTION,
    "What happens in this video?",
    "Describe the setting.",
    "Which colours stand out, and where?",
    "Tell the story of this video.",
    "What is in the background?",
    "How does the scene change from start to end?",
    "Describe the lighting and the camera work.",
)
PAUSE_TOKENS = 2000  # an answer that outlasts the encoding of another video
Rate = Callable[[int], float]  # tokens a second, for answers of this length


def _decoded(answers: Sequence[Answer]) -> int:
    return sum(answer.stats.new_tokens - 1 for answer in answers)


def batch_rate(decoder: VideoSpecDecoder, video: Video, size: int, tokens: int) -> float:
    """It is over all the questions, by the caller's clock. The video and the questions have been prefilled before."""
    questions = list(islice(cycle(QUESTIONS), max(size, len(QUESTIONS))))
    began = time.perf_counter()
    decoded = 0
    for first in range(0, len(questions), size):
        batch = questions[first : first + size]
        decoded += _decoded(decoder.generate(video, batch, max_new_tokens=tokens, min_new_tokens=tokens))
    return decoded / (time.perf_counter() - began)


def longest_pause(decoder: VideoSpecDecoder, video: Video) -> float:
    """Returns the longest wait between one caller's tokens while another's new video is encoded and prefilled."""
    times = []

    def on_progress(_: Progress) -> None:
        times.append(time.perf_counter())

    mirrored = Video(video.frames[:, :, ::-1], video.timestamps)
    stream = decoder.stream(
        video, QUESTION, max_new_tokens=PAUSE_TOKENS, min_new_tokens=PAUSE_TOKENS, on_progress=on_progress
    )
    with stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        other = thread.submit(decoder.generate, mirrored, QUESTION, max_new_tokens=1)
        for _ in stream:
            if other.done():
                break
        other.result()
    return max(later - earlier for earlier, later in pairwise(times))


def llama_cpp_rates(arguments: argparse.Namespace, context: int, cleanup: ExitStack) -> dict[str, dict[int, Rate]]:
    from parallelvlm.eval.benchmarks import gguf_files, llamacpp

    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "F16"
    gguf_files.write_language_model(Checkpoint.open(arguments.model).load_stock(torch.float32), path)
    return {
        name: {
            size: llamacpp.Batch(path, context, size, arguments.max_new_tokens, flash_attention, cleanup).rate
            for size in arguments.batch_sizes
        }
        for name, flash_attention in harness.llama_cpp_methods(arguments).items()
    }


def run(arguments: argparse.Namespace) -> Report:
    if len(arguments.videos) > 1:
        raise OptionError("this suite takes one video")
    peers = harness.llama_cpp_methods(arguments)
    (video,) = harness.load_videos(arguments)
    pool = ModelPool.from_arguments(arguments, prefill_cache_mb=None)
    decoders = {name: pool.decoder(name) for name in ("none", "auto")}
    sizes = arguments.batch_sizes

    rates: dict[str, dict[int, Rate]] = {}
    for name, decoder in decoders.items():
        first, *_ = decoder.generate(video, QUESTIONS, max_new_tokens=8)  # prefills, and warms up
        rates[name] = {size: partial(batch_rate, decoder, video, size) for size in sizes}
    with ExitStack() as cleanup:
        if peers:
            rates |= llama_cpp_rates(arguments, first.stats.prompt_tokens, cleanup)
        methods = {f"{name} x {size}": own[size] for size in sizes for name, own in rates.items()}
        readings = harness.take_turns(methods, [arguments.max_new_tokens] * arguments.repeats)

    rows = ([name, *(f"{median(readings[f'{name} x {size}']):.1f}" for size in sizes)] for name in rates)
    pause = f"Longest pause while another video is encoded: {longest_pause(decoders['auto'], video):.2f} s."
    header = ["tokens/s, by requests at once", *map(str, sizes)]
    return Report(pool.device, [Table.of(header, rows), pause])
