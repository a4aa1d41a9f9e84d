"""Ask one question after another about a video."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from parallelvlm.cli import arguments as shared
from parallelvlm.cli.terminal import Bars, note, show
from parallelvlm.errors import ParallelVLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("video", nargs="?", help="a video file (default: a small rendered sample)")
    parser.add_argument("--json", action="store_true", help="print each answer as one line of JSON")
    shared.add_frame_options(parser)
    shared.add_generation_options(parser)
    shared.add_model_options(parser)
    shared.add_draft_options(parser)


def _questions() -> Iterator[str]:
    """A line each, from a person or from a pipe."""
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() line editing
    note("Ask about the video. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
    note("")


def run(arguments: argparse.Namespace) -> int:
    from parallelvlm.video.render import sample_clip

    video = sample_clip() if arguments.video is None else arguments.video
    decoder, about, generation = shared.prepare(arguments, video, "?")
    chat = decoder.chat(video, **about)
    for question in filter(None, map(str.strip, _questions())):
        try:
            with closing(Bars()) as bars:
                show(chat.stream(question, on_progress=bars, **generation), arguments.json)
        except (KeyboardInterrupt, ParallelVLMError) as error:
            if not sys.stdin.isatty():
                raise
            note("\nstopped" if isinstance(error, KeyboardInterrupt) else f"error: {error}")
    return 0
