"""Work ahead of the question: how soon an answer starts, how many frames a second are watched, and at what cost."""

import argparse
import base64
import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from parallelvlm import Answer, Video, VideoSpecDecoder
from parallelvlm.console.terminal import note
from parallelvlm.eval.benchmarks import harness, servers
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.benchmarks.suites import LIVE_PARTS
from parallelvlm.live.window import WORDING
from parallelvlm.models.loading import Checkpoint, choose_device
from parallelvlm.options import PRECISIONS, QUESTION, check_choice
from parallelvlm.video.render import write_clip
from parallelvlm.video.sequence import Picture

WINDOW = 4
STILL_SECONDS = 34
ASKED, STANDING = "What is happening?", "Is there a person?"
NOISE, CAMERA_RATE = 6, 15  # a standard deviation in levels of 255, and frames a second
Row = tuple[str, str]
Watching = Callable[[Video], float]  # returns the seconds that each new frame takes, once the window is full


def _times(answer: Answer) -> str:
    stats = answer.stats
    return f"{stats.first_token_seconds:.2f} s to the first token, {stats.tokens_per_second:.0f} tokens/s"


def _medians(answers: Sequence[Answer]) -> tuple[float, float, float]:
    figures = [
        (each.stats.first_token_seconds, each.stats.tokens_per_second, each.stats.total_seconds) for each in answers
    ]
    first, rate, total = np.median(figures, 0)
    return first, rate, total


def _per_frame(video: Video, see: Callable[[int], object]) -> float:
    """`see` takes the number of the newest frame. The first full window is not timed."""
    see(WINDOW - 1)
    began = time.perf_counter()
    for newest in range(WINDOW, len(video)):
        see(newest)
    return (time.perf_counter() - began) / (len(video) - WINDOW)


def _window(video: Video, newest: int) -> Video:
    return Video(video.frames[newest + 1 - WINDOW : newest + 1])


def watched(decoder: VideoSpecDecoder, video: Video) -> float:
    with decoder.watch(None, window=WINDOW, reuse_static=False) as live:
        observations = live.observations(STANDING)

        def see(newest: int) -> None:
            for number in range(live.status.sampled, newest + 1):
                live.push(video.frames[number], number)
            next(each for each in observations if each.window.times[-1] == newest)

        return _per_frame(video, see)


def _jpeg(picture: Picture) -> str:
    Image.fromarray(picture).save(data := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(data.getvalue()).decode()


def served(client: Any, model: str, video: Video) -> float:
    """The server's frame cache spares it the tower for the frames that it has seen."""

    def see(newest: int) -> None:
        url = "data:video/jpeg;base64," + ",".join(map(_jpeg, _window(video, newest).frames))
        body = servers.request_body(model, url, 1, WORDING.format(STANDING))
        client.post("/v1/chat/completions", json=body).raise_for_status()

    return _per_frame(video, see)


def _with_llama_cpp(files: Sequence[Path], tokens: int, flash_attention: bool, video: Video) -> float:
    """It keeps nothing from one window to the next, so two windows tell its speed."""
    from parallelvlm.eval.benchmarks.llamacpp import VideoModel

    with ExitStack() as cleanup:
        model = VideoModel(files[0], files[1], tokens + 1, flash_attention, cleanup)
        return mean(model.prefill_frames(_window(video, newest), tokens) for newest in (WINDOW, WINDOW + 1))


def _camera(pictures: Sequence[Picture]) -> io.BytesIO:
    """A recording of a second for each picture, with sensor noise."""
    noise = np.random.default_rng(0).normal(0, NOISE, (CAMERA_RATE + 2, *pictures[0].shape)).astype(np.int16)
    shown = (picture for picture in pictures for _ in range(CAMERA_RATE))
    frames = ((picture + noise[at % len(noise)]).clip(0, 255).astype(np.uint8) for at, picture in enumerate(shown))
    even = (frame[: len(frame) & ~1, : frame.shape[1] & ~1] for frame in frames)
    write_clip(file := io.BytesIO(), map(Image.fromarray, even), CAMERA_RATE, "libx264")
    return file


class Trial:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._length = arguments, {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        self._videos = harness.load_videos(arguments)
        # With no cache, every call but a window's own is cold.
        self._decoders = {
            precision: VideoSpecDecoder.from_pretrained(arguments.model, precision=precision, prefill_cache_mb=0)
            for precision in PRECISIONS
        }
        for decoder in self._decoders.values():
            decoder.generate(_window(self._videos[0], WINDOW), QUESTION, max_new_tokens=2)

    def _ask(self, asked: Any, *given: Any) -> Answer:
        answer: Answer = asked(*given, ASKED, **self._length)
        return answer

    def first_token(self) -> Iterator[Row]:
        for precision, decoder in self._decoders.items():
            cold, ready, during = list[Answer](), list[Answer](), list[Answer]()
            for video in self._videos:
                cold.append(self._ask(decoder.generate, _window(video, WINDOW - 1)))  # before a window holds its prefix
                with decoder.watch(None, window=WINDOW, reuse_static=False) as live:
                    for second in range(WINDOW):
                        live.push(video.frames[second], second)
                    window = live.window
                    ready.append(self._ask(window.ask))
                    live.push(video.frames[WINDOW], WINDOW)
                    time.sleep(cold[-1].stats.vision_seconds / WINDOW / 2)
                    during.append(window.ask("What can be seen?", **self._length))
                note(f"{precision}: cold {_times(cold[-1])}; ready {_times(ready[-1])}")
            baseline = _medians(cold)
            kinds = {"A cold call": cold, "A ready window": ready, "The same, while the next is encoded": during}
            for name, answers in kinds.items():
                first, rate, total = _medians(answers)
                figures = (
                    f"first token {first:.3f} s ({baseline[0] / first:.0f}x), {rate:.0f} tokens/s, {total:.1f} s in all"
                )
                yield f"{name}, {precision}", figures
            equal = sum(one.token_ids == other.token_ids for one, other in zip(cold, ready, strict=True))
            yield f"Equal tokens, {precision}", f"{equal} of {len(cold)}"

    def throughput(self) -> Iterator[Row]:
        model, methods = self._arguments.model, dict[str, Watching]()
        with ExitStack() as cleanup:
            if peers := harness.llama_cpp_methods(self._arguments):
                from parallelvlm.eval.benchmarks.gguf_files import write_both

                folder = Path(cleanup.enter_context(TemporaryDirectory()))
                files = write_both(Checkpoint.open(model).load_stock(torch.float32), folder)
                standing = WORDING.format(STANDING)
                answer = self._decoders["fast"].generate(_window(self._videos[0], WINDOW), standing, max_new_tokens=1)
                tokens = answer.stats.prompt_tokens
                methods |= {name: partial(_with_llama_cpp, files, tokens, flash) for name, flash in peers.items()}
            for precision, decoder in self._decoders.items():
                command = [*servers.PARALLELVLM, "--model", model, "--precision", precision]
                methods[f"serve, {precision}"] = partial(served, cleanup.enter_context(servers.running(command)), model)
                methods[f"watch, {precision}"] = partial(watched, decoder)
            short = [Video(video.frames[: 2 * WINDOW]) for video in self._videos]
            seconds = {name: median(each) for name, each in harness.take_turns(methods, short).items()}
        baseline = min(seconds[name] for name in peers) if peers else seconds["serve, exact"]
        for name, taken in seconds.items():
            yield f"Frames a second, {name}", f"{1 / taken:.2f} ({baseline / taken:.1f}x)"

    def still(self) -> Iterator[Row]:
        """The cost of a still and a busy scene, in seconds of all cores for a second of video, decoding included, once
        the window is full.
        """
        decoder, costs = self._decoders["fast"], dict[str, list[float]]()
        for video in self._videos:
            scenes = {"still": [video.frames[0]] * STILL_SECONDS, "busy": list(video.frames[: 2 * WINDOW])}
            for name, pictures in scenes.items():
                with decoder.watch(_camera(pictures), window=WINDOW, reuse_static=name == "still") as live:
                    clock = [time.process_time() for _ in islice(live.observations(STANDING), WINDOW - 1, None)]
                costs.setdefault(name, []).append((clock[-1] - clock[0]) / (len(clock) - 1))
        still, busy = mean(costs["still"]), mean(costs["busy"])
        yield "Core seconds for a second, fast", f"{still:.3f} if still and {busy:.2f} if busy ({still / busy:.1%})"

    def repeats(self) -> Iterator[Row]:
        """`generate` gives the same answer, and its drafters do not have the last one."""
        decoder, answers = self._decoders["fast"], dict[str, list[Answer]]()
        for video in self._videos:
            with decoder.watch(None, window=WINDOW, reuse_static=False) as live:
                for second, picture in enumerate(video.frames[: 2 * WINDOW]):
                    live.push(picture, second)
                    if second >= WINDOW - 1:
                        pair = {
                            "without": decoder.generate(live.video, QUESTION, **self._length),
                            "with": live.ask(QUESTION, **self._length),
                        }
                        for name, answer in pair.items() if second >= WINDOW else ():
                            answers.setdefault(name, []).append(answer)
        for name, own in answers.items():
            tokens = sum(answer.stats.new_tokens - 1 for answer in own)
            passes, seconds = (
                sum(getattr(each.stats, part) for each in own) for part in ("target_passes", "decode_seconds")
            )
            yield (
                f"A description, {name} the last as a draft",
                f"{tokens / passes:.2f} tokens/pass, {tokens / seconds:.0f} tokens/s",
            )


def run(arguments: argparse.Namespace) -> Report:
    for part in arguments.parts:
        check_choice("a part", part, LIVE_PARTS)
    harness.llama_cpp_methods(arguments)
    trial, rows = Trial(arguments), list[Row]()
    for part in filter(arguments.parts.__contains__, LIVE_PARTS):
        for row in getattr(trial, part.replace("-", "_"))():
            note(": ".join(row))
            rows.append(row)
    return Report(choose_device("auto"), [Table.of(["Measurement", "Result"], rows)])
