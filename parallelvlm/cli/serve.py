"""Serve OpenAI's chat completions and responses APIs."""

import argparse
import os
import signal
import socket
from dataclasses import replace
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError, ParallelVLMError, system_reason
from parallelvlm.options import (
    DraftOptions,
    FrameOptions,
    MemoryOptions,
    RedundancyOptions,
    ScoringOptions,
    check_integer,
)
from parallelvlm.options.declaring import declarations
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.server.options import ServerOptions

NEEDED = ("fastapi", "httpx", "prometheus_client", "uvicorn")
SHUTDOWN_SECONDS = 600  # else a client that never reads would keep a stopping server alive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines connect (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: --model)")
    several: Any = {"nargs": "+", "action": "extend"}
    add(
        "--api-key",
        **several,
        metavar="KEY",
        help="PARALLELVLM_API_KEY does the same, and stays out of the process list",
    )
    add("--allowed-origins", **several, metavar="ORIGIN", help="web pages from these may call the server")
    add("--allowed-local-media-path", type=Path, metavar="DIR", help="file:// URLs may name the files below it")
    add("--allowed-media-domains", **several, metavar="HOST", help="http(s) URLs may name these")
    shared.add_flags(parser.add_argument_group("limits"), ServerOptions)
    shared.add_frame_options(parser, stretch=False)
    shared.add_speech_options(parser)
    scoring = parser.add_argument_group(
        "selecting by the question, which clients can do only with this flag or --select question"
    )
    shared.add_flags(scoring, ScoringOptions, only=["frame_model"])
    shared.add_redundancy_options(parser)
    shared.add_model_options(parser)
    shared.add_memory_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser)


def _keys_in_environment() -> list[str]:
    """A variable that is set and empty is an empty key, which is refused. It must not leave the server open."""
    given = os.environ.get("PARALLELVLM_API_KEY")
    return [] if given is None else given.split() or [given]


def _options(arguments: argparse.Namespace) -> ServerOptions:
    return ServerOptions(
        arguments.served_model_name or arguments.model,
        tuple(arguments.api_key or _keys_in_environment()),
        arguments.allowed_local_media_path and arguments.allowed_local_media_path.expanduser(),
        tuple(arguments.allowed_media_domains or ()),
        tuple(arguments.allowed_origins or ()),
        frames=shared.chosen(arguments, FrameOptions),
        speech=shared.chosen(arguments, SpeechOptions),
        scoring=shared.chosen(arguments, ScoringOptions),
        redundancy=shared.chosen(arguments, RedundancyOptions),
        **{name: value for name in declarations(ServerOptions) if (value := getattr(arguments, name)) is not None},
    )


def _bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so while the model loads, a client is refused and not left waiting."""
    check_integer("port", port, 0, 65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host}:{port}: {system_reason(error)}") from error
    return bound


def run(arguments: argparse.Namespace) -> int:
    options = _options(arguments)
    shared.given(arguments, DraftOptions), shared.given(arguments, MemoryOptions)
    if not all(map(find_spec, NEEDED)):
        raise ParallelVLMError("the server needs more packages: pip install 'parallelvlm[serve]'")
    with _bind(arguments.host, arguments.port) as bound:
        quiet_loading()
        import uvicorn

        from parallelvlm.server.app import create_app

        checkpoint = shared.open_checkpoint(arguments)
        checkpoint.check_template()
        host, port = bound.getsockname()[:2]
        options = replace(options, loopback_name=arguments.host if ip_address(host).is_loopback else None)
        app = create_app(shared.load_decoder(arguments, checkpoint), options)
        bound.listen()
        if not (options.api_keys or options.loopback_name):
            note("warning: anyone who can reach this machine can use the server; --api-key prevents that")
        note(f"serving {options.served_model_name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down cleanly
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=SHUTDOWN_SECONDS)).run([bound])
    return 0
