"""Servers in processes of their own, and the videos and requests that the `serving` suite sends them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image

from parallelvlm import ParallelVLMError, Video
from parallelvlm.options import QUESTION
from parallelvlm.video.render import write_clip

HOST = "127.0.0.1"
LOG_LINES = 20  # of a server, shown after a failure
PARALLELVLM = ("-m", "parallelvlm", "serve", "--allowed-media-domains", HOST)
# transformers 5.27 decodes the sound of a video for SmolVLM2, and refuses one that has none. This turns that off.
TRANSFORMERS = (
    "-c",
    "from transformers.cli.serving import model_manager, utils; from transformers.cli.transformers import app;"
    "model_manager.ModelLoader.get_model_modality = lambda *_: utils.Modality.VLM; app()",
    "serve",
)


def fresh_clips(videos: Sequence[Video], folder: Path) -> Iterator[Path]:
    """Each is one of the `videos`, moved sideways by its own amount, so that no cache has any of its frames."""
    for shift, video in enumerate(cycle(videos), 1):
        frames = np.roll(video.frames, shift, axis=2)
        even = frames[:, : frames.shape[1] & ~1, : frames.shape[2] & ~1]
        path = folder / f"{shift}.mp4"
        with path.open("wb") as file:
            write_clip(file, map(Image.fromarray, even), 1)
        yield path


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def file_server(folder: Path) -> Iterator[str]:
    """Its URL. `transformers serve` takes no video in a `data:` URL."""
    with ThreadingHTTPServer((HOST, 0), partial(_QuietHandler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running(arguments: Sequence[str]) -> Iterator[httpx.Client]:
    """Starts Python with these arguments and a free port, and gives a client once the server is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *arguments, "--host", HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process,
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    raise ParallelVLMError(f"{' '.join(command)} has ended")
                time.sleep(0.2)
            yield client
        except Exception:
            log.seek(0)
            print(*log.readlines()[-LOG_LINES:], sep="", file=sys.stderr)
            raise
        finally:
            with suppress(ProcessLookupError):  # the whole group, since `transformers serve` has a worker process
                os.killpg(process.pid, signal.SIGKILL)


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def request_body(model: str, url: str, tokens: int, question: str = QUESTION) -> dict[str, Any]:
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": question}]
    return {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
