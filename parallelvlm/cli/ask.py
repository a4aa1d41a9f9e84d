"""Answer a question about a video."""

import argparse
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from parallelvlm.answer import Answer
from parallelvlm.console import arguments as shared
from parallelvlm.console.local import prepare
from parallelvlm.console.terminal import Bars, note, show
from parallelvlm.options import QUESTION, check_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_video(parser, stdin=True)
    parser.add_argument("question", nargs="?", default=QUESTION, help='(default: "%(default)s")')
    parser.add_argument(
        "--json", action="store_true", help="print text, token_ids, finish_reason, frame_times and stats as JSON"
    )
    shared.add_server_options(parser)
    shared.add_asking_options(parser, transcript="auto")
    shared.add_model_options(parser)
    shared.add_spread_options(parser)
    shared.add_draft_options(parser)


def run(arguments: argparse.Namespace) -> int:
    check_text("the question", arguments.question)
    stream, basis = _asking(arguments)
    if arguments.video is None:
        note("No video given, so here is a rendered one: a red ball bounces towards a tree.", f"> {arguments.question}")
    with closing(Bars()) as bars:
        show(stream(question=arguments.question, on_progress=bars), arguments, basis)
    return 0


def _asking(arguments: argparse.Namespace) -> tuple[Callable[..., Any], Callable[[Answer], str]]:
    if arguments.server:
        from parallelvlm.console.remote import Remote

        remote = Remote(arguments, is_chat=False)
        return remote.stream, remote.basis
    local = prepare(arguments, arguments.question)
    return partial(local.decoder.stream, **local.about, **local.generation), local.basis
