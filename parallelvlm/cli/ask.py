"""Answer a question about a video."""

import argparse
from contextlib import closing

from parallelvlm.cli import arguments as shared
from parallelvlm.cli.terminal import Bars, note, show
from parallelvlm.options import check_text

QUESTION = "Describe this video in detail."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("video", nargs="?", help="a video file (default: a small rendered sample)")
    parser.add_argument("question", nargs="?", default=QUESTION, help='(default: "%(default)s")')
    parser.add_argument("--json", action="store_true", help="print text, token_ids, finish_reason and stats as JSON")
    shared.add_frame_options(parser)
    shared.add_generation_options(parser)
    shared.add_model_options(parser)
    shared.add_draft_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from parallelvlm.video.render import sample_clip

    check_text("the question", arguments.question)
    video = sample_clip() if arguments.video is None else arguments.video
    decoder, about, generation = shared.prepare(arguments, video, arguments.question)
    if arguments.video is None:
        note(f"No video given, so here is a rendered one: a red ball bounces towards a tree.\n> {arguments.question}")
    with closing(Bars()) as bars:
        show(decoder.stream(video, arguments.question, on_progress=bars, **about, **generation), arguments.json)
    return 0
