"""Ask one question after another about a video."""

import argparse
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from parallelvlm.answer import Answer
from parallelvlm.console import arguments as shared
from parallelvlm.console.local import prepare
from parallelvlm.console.terminal import Bars, is_first_rank, note, show
from parallelvlm.errors import OptionError, ParallelVLMError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_video(parser, stdin=False)
    parser.add_argument("--json", action="store_true", help="print each answer as one line of JSON")
    shared.add_server_options(parser)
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
def _preparing(prepare_chat: Callable[..., object], is_joined: bool) -> Iterator[None]:
    """Encodes the video while the first question is being typed."""

    def work() -> None:
        with suppress(Exception):  # the question will meet the same error, and report it
            prepare_chat(stop=stop)

    stop = threading.Event()
    (thread := threading.Thread(target=work, name="parallelvlm-prepare", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        if is_joined:
            thread.join()


def _answer(
    stream: Callable[..., Any], question: str, basis: Callable[[Answer], str], arguments: argparse.Namespace
) -> None:
    try:
        with closing(Bars()) as bars:
            show(stream(question, on_progress=bars), arguments, basis)
    except (KeyboardInterrupt, ParallelVLMError) as error:
        if not sys.stdin.isatty():
            raise
        lines = ("", "stopped") if isinstance(error, KeyboardInterrupt) else (f"error: {error}",)
        note(*lines)


def run(arguments: argparse.Namespace) -> int:
    if arguments.video == "-":
        raise OptionError("chat reads its questions from stdin, so the video must be a file")
    questions = filter(None, map(str.strip, _questions())) if is_first_rank(arguments) else iter(())
    (_through_server if arguments.server else _here)(questions, arguments)
    return 0


def _through_server(questions: Iterator[str], arguments: argparse.Namespace) -> None:
    from parallelvlm.console.remote import Remote

    remote = Remote(arguments, is_chat=True)
    with _preparing(remote.prepare, is_joined=False) if sys.stdin.isatty() else nullcontext():
        for question in questions:
            _answer(remote.stream, question, remote.basis, arguments)


def _here(questions: Iterator[str], arguments: argparse.Namespace) -> None:
    local = prepare(arguments, "?")
    from parallelvlm.runtime.placement import Ranks

    chat = local.decoder.chat(**local.about)
    ranks = Ranks(int(os.environ["WORLD_SIZE"]) if arguments.tensor_parallel else 1)
    # Several processes must do all in the same order.
    with nullcontext() if ranks.count > 1 else _preparing(chat.prepare, is_joined=True):
        while question := ranks.agree(next(questions, "")):
            _answer(partial(chat.stream, **local.generation), question, local.basis, arguments)
