"""Chat with a video in the browser, and watch the speed-up."""

import argparse
import os
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from parallelvlm.cli import arguments as shared
from parallelvlm.cli.terminal import note, quiet_loading
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.options import DraftOptions, FrameOptions, check_integer

MAX_FRAMES = 64  # that a visitor can ask for, unless --num-frames is higher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: %(default)s)")
    add("--port", type=int, metavar="N", help="(default: the first free one from 7860)")
    add("--share", action="store_true", help="also serve the page at a public gradio.live address")
    add("--num-frames", type=int, metavar="N", help="the page's first setting (default: 8 on a CPU, 32 on a GPU)")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="likewise (default: %(default)s)")
    add("--max-upload-mb", type=int, default=1024, metavar="N", help="(default: %(default)s)")
    add("--cached-videos", type=int, default=4, metavar="N", help="chats kept encoded (default: %(default)s)")
    shared.add_model_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser)


def _check(arguments: argparse.Namespace) -> None:
    for name in ("max_new_tokens", "max_upload_mb", "cached_videos"):
        check_integer(name, getattr(arguments, name), 1)
    shared.given(arguments, FrameOptions)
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
        raise ParallelVLMError("the demo needs Gradio: pip install 'gradio>=6'")


def run(arguments: argparse.Namespace) -> int:
    options = DraftOptions(**shared.given(arguments, DraftOptions))
    _check(arguments)
    with tempfile.TemporaryDirectory(prefix="parallelvlm-demo-") as folder:
        uploads = Path(folder).resolve()
        os.environ |= {"GRADIO_TEMP_DIR": str(uploads), "GRADIO_ANALYTICS_ENABLED": "False"}
        note(f"loading {arguments.model}")
        quiet_loading()
        from parallelvlm.demos import page
        from parallelvlm.demos.studio import Settings, Studio
        from parallelvlm.subject import default_frames

        decoder = shared.load_decoder(arguments, arguments.model)
        frames = arguments.num_frames or default_frames(decoder._engine.target.stack.device)
        defaults = Settings(frames, "", "", options.drafter, options.keep_ratio, arguments.max_new_tokens, 0.0, "")
        with Studio(decoder, defaults, max(frames, MAX_FRAMES), arguments.cached_videos, uploads) as studio:
            page.serve(studio, arguments.host, arguments.port, arguments.share, arguments.max_upload_mb)
    return 0


if __name__ == "__main__":
    from parallelvlm.cli import main

    sys.exit(main(["demo", *sys.argv[1:]]))
