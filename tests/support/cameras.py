"""Cameras on the loopback, and a model that says yes to a bright picture."""

import io
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from parallelvlm.live.window import WindowPrompt

from support import clips

HOST = "127.0.0.1"
PATIENCE = 60
DARK, BRIGHT = 20, 230


def until(condition):
    """Returns its first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return value


def flat(level, size=(48, 64)):
    return np.full((*size, 3), level, np.uint8)


def say_yes_to_light(monkeypatch):
    """The model still runs. The probability is then replaced by the brightness of the window's newest frame."""
    prefill = WindowPrompt.prefill

    def by_brightness(self, questions, stop):
        return dict.fromkeys(prefill(self, questions, stop), float(self.video.frames[-1].mean() / 255))

    monkeypatch.setattr(WindowPrompt, "prefill", by_brightness)


def write_levels(path, levels, **muxing):
    """A second of video for each level of grey."""
    import av

    pictures = (flat(level) for level in levels for _ in range(10))
    return clips.write(
        path, range(10 * len(levels)), store=lambda _: av.VideoFrame.from_ndarray(next(pictures)), **muxing
    )


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def serving(respond, port=0, context=None):
    """`respond` takes each request's handler. It gives the server, whose `is_down` is set when it is to end."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                respond(self)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, port), Handler) as server:
        server.is_down, server.place = threading.Event(), f"{HOST}:{server.server_port}"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.is_down.set()
            server.shutdown()


def reply(handler, body=b"", status=200, **headers):
    handler.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        handler.send_header(name.replace("_", "-"), str(value))
    handler.end_headers()
    handler.wfile.write(body)


def motion_jpeg(show):
    """Sends what `show` returns 25 times a second, or nothing while that is None."""

    def respond(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        handler.end_headers()
        while not handler.server.is_down.wait(0.04):
            if (picture := show()) is not None:
                Image.fromarray(picture).save(data := io.BytesIO(), "JPEG")
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {data.tell()}\r\n\r\n"
                handler.wfile.write(head.encode() + data.getvalue() + b"\r\n")

    return respond
