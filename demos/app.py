"""Chat with a video in the browser, and watch the speed-up."""

import argparse
import os
import runpy
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.options import (
    ANSWER_TOKENS,
    FRAME_EMBEDDER,
    TEXT_EMBEDDER,
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    check_integer,
)
from parallelvlm.options.declaring import check_number
from parallelvlm.options.speech import TRANSCRIPT_MODES, SpeechOptions

if TYPE_CHECKING:
    from gradio import Blocks

    from parallelvlm.demos.service import Service

MAX_FRAMES = 256  # unless --num-frames is higher
MAX_SECONDS = 3600  # to transcribe, and to search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: %(default)s)")
    add("--port", type=int, metavar="N", help="(default: the first free one from 7860)")
    add("--share", action="store_true", help="also serve the page at a public gradio.live address")
    add("--num-frames", type=int, metavar="N", help="the page's first setting (default: the model's own frames)")
    add("--max-new-tokens", type=int, metavar="N", help="likewise (default: 256, or more for a model that thinks)")
    add(
        "--max-frames",
        type=int,
        metavar="N",
        help=f"the most that a visitor can ask for, and that the model's own rule gets (default: {MAX_FRAMES})",
    )
    add("--max-upload-mb", type=int, default=1024, metavar="N", help="(default: %(default)s)")
    add(
        "--cached-videos",
        type=int,
        default=4,
        metavar="N",
        help="chats kept encoded, answers at once, and live streams (default: %(default)s)",
    )
    add("--no-prepare", action="store_true", help="encode an upload only once it is asked about")
    add("--trained-to-locate", action="store_true", help="offer Locate with a model that was fine-tuned for it")
    _add_speech_options(parser)
    _add_search_options(parser)
    shared.add_model_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser)


def _add_speech_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speech, which a visitor can turn off")
    meaning = "auto takes subtitles, or else transcribes the sound (default: auto)"
    group.add_argument("--transcript", choices=TRANSCRIPT_MODES, default="auto", help=meaning)
    shared.add_flags(group, SpeechOptions, without=["transcript"])
    meaning = "the most that is transcribed for a question (default: %(default)s)"
    group.add_argument("--max-sound-seconds", type=float, default=MAX_SECONDS, metavar="S", help=meaning)


def _add_search_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("search, whose models are loaded at the first search").add_argument
    add("--frame-model", default=FRAME_EMBEDDER, metavar="MODEL", help="a SigLIP (default: %(default)s)")
    add("--text-model", default=TEXT_EMBEDDER, metavar="MODEL", help="for speech (default: %(default)s)")
    meaning = "the most video that is searched at once (default: %(default)s)"
    add("--max-search-seconds", type=float, default=MAX_SECONDS, metavar="S", help=meaning)


def _check(arguments: argparse.Namespace) -> None:
    shared.given(arguments, GenerationOptions)
    for name in ("max_upload_mb", "cached_videos"):
        check_integer(name, getattr(arguments, name), 1)
    for name in ("max_sound_seconds", "max_search_seconds"):
        check_number(name, getattr(arguments, name))
    shared.given(arguments, SpeechOptions)
    shared.given(arguments, DraftOptions)
    shared.given(arguments, FrameOptions)
    if arguments.max_frames is not None:
        check_integer("max_frames", arguments.max_frames, arguments.num_frames or 1)
    if arguments.port is not None:
        check_integer("port", arguments.port, 1, 65535)
    try:
        family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
        socket.create_server((arguments.host.strip("[]"), arguments.port or 0), family=family).close()
    except OSError as error:
        raise OptionError(
            f"cannot listen on {arguments.host}: {error.strerror}; try another --port or --host"
        ) from error
    if not find_spec("gradio"):
        raise ParallelVLMError("the demo needs more packages: pip install 'parallelvlm[demo]'")


def open_service(arguments: argparse.Namespace, uploads: Path) -> "Service":
    from parallelvlm.demos.decoders import Decoders
    from parallelvlm.demos.listening import Listener
    from parallelvlm.demos.searching import Searcher
    from parallelvlm.demos.service import Service
    from parallelvlm.demos.settings import Settings

    options, decoders = shared.chosen(arguments, DraftOptions), Decoders(arguments)
    defaults = Settings(
        num_frames=arguments.num_frames,
        start="",
        end="",
        drafter=options.drafter,
        keep_ratio=options.keep_ratio,
        max_new_tokens=shared.token_limit(arguments, decoders.checkpoint) or ANSWER_TOKENS,
        temperature=0.0,
        seed="",
        precision=decoders.first_precision,
    )
    max_frames = arguments.max_frames or max(arguments.num_frames or 0, MAX_FRAMES)
    listener = Listener(decoders.transcriber, shared.chosen(arguments, SpeechOptions), arguments.max_sound_seconds)
    models, hub = (arguments.frame_model, arguments.text_model), shared.chosen(arguments, HubOptions)
    searcher = Searcher(*models, decoders.device, hub, arguments.max_search_seconds)
    cached, fine_tuned = arguments.cached_videos, arguments.trained_to_locate
    return Service(
        decoders, listener, searcher, defaults, max_frames, cached, uploads, fine_tuned, not arguments.no_prepare
    )


@contextmanager
def serving(arguments: argparse.Namespace) -> Iterator[tuple["Service", "Blocks"]]:
    """Loads the model and serves the page. Every upload is deleted at the end."""
    _check(arguments)
    with tempfile.TemporaryDirectory(prefix="parallelvlm-demo-") as folder:
        uploads = Path(folder).resolve()
        os.environ |= {"GRADIO_TEMP_DIR": str(uploads), "GRADIO_ANALYTICS_ENABLED": "False"}
        note(f"loading {arguments.model}")
        quiet_loading()
        from parallelvlm.demos import page

        with (
            open_service(arguments, uploads) as service,
            page.launched(service, arguments.host, arguments.port, arguments.share, arguments.max_upload_mb) as blocks,
        ):
            yield service, blocks


def run(arguments: argparse.Namespace) -> int:
    """Until Ctrl-C or SIGTERM."""
    with serving(arguments) as (_, blocks):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a service manager's stop cleans up too
        public = f" and {blocks.share_url}" if blocks.share_url else ""
        note(f"The demo is at {blocks.local_url}{public} (Ctrl-C ends it)")
        blocks.block_thread()
    return 0


if __name__ == "__main__":
    sys.argv.insert(1, "demo")
    runpy.run_module("parallelvlm", run_name="__main__")
