"""Ask one question after another about a video."""

import argparse
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import Bars, is_first_rank, note, show
from parallelvlm.errors import OptionError, ParallelVLMError

if TYPE_CHECKING:
    from parallelvlm import Chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_video(parser, stdin=False)
    parser.add_argument("--json", action="store_true", help="print each answer as one line of JSON")
    shared.add_asking_options(parser, transcript="auto")
    shared.add_model_options(parser)
    shared.add_spread_options(parser)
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


@contextmanager
def _preparing(chat: "Chat") -> Iterator[None]:
    """Encodes the video while the first question is being typed."""

    def prepare() -> None:
        with suppress(Exception):  # the question will meet the same error, and report it
            chat.prepare(stop=stop)

    stop = threading.Event()
    (thread := threading.Thread(target=prepare, name="parallelvlm-prepare", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _answer(chat: "Chat", question: str, generation: dict[str, Any], arguments: argparse.Namespace) -> None:
    try:
        with closing(Bars()) as bars:
            show(chat.stream(question, on_progress=bars, **generation), arguments)
    except (KeyboardInterrupt, ParallelVLMError) as error:
        if not sys.stdin.isatty():
            raise
        lines = ("", "stopped") if isinstance(error, KeyboardInterrupt) else (f"error: {error}",)
        note(*lines)


def run(arguments: argparse.Namespace) -> int:
    if arguments.video == "-":
        raise OptionError("chat reads its questions from stdin, so the video must be a file")
    decoder, about, generation = shared.prepare(arguments, "?")
    from parallelvlm.runtime.placement import Ranks

    chat, ranks = decoder.chat(**about), Ranks(int(os.environ["WORLD_SIZE"]) if arguments.tensor_parallel else 1)
    questions = filter(None, map(str.strip, _questions())) if is_first_rank(arguments) else iter(())
    with nullcontext() if ranks.count > 1 else _preparing(chat):  # several processes must do all in the same order
        while question := ranks.agree(next(questions, "")):
            _answer(chat, question, generation, arguments)
    return 0
