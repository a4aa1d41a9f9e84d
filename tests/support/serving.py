"""A real server on a thread, and the pieces of a request to it."""

import base64
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from parallelvlm.server.app import create_app
from parallelvlm.server.options import ServerOptions


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Running:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    def create(self, *parts, **options):
        options = {"messages": asking(*parts), "max_tokens": 12} | options
        return self.openai.chat.completions.create(model="tiny", **options)

    def post(self, *parts, **body):
        return self.http.post("/v1/chat/completions", json={"messages": asking(*parts), "max_tokens": 2} | body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(own.value for own in samples if own.name == f"parallelvlm_{name}" and own.labels == labels)

    def send(self, body, length=None):
        """A request on a bare socket, which reads nothing and has next to no buffer."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
        return connection


@contextmanager
def serving(decoder, **options):
    app = create_app(decoder, ServerOptions("tiny", **options))
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_config=None, timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        running = Running(server.servers[0].sockets[0].getsockname()[1])
        with running.http, running.openai:
            yield running
    finally:
        server.should_exit = True
        thread.join()


def data_url(data, kind="video/mp4"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def video_part(given):
    """Of a URL, or of a file's bytes."""
    return {
        "type": "video_url",
        "video_url": {"url": given if isinstance(given, str) else data_url(given.read_bytes())},
    }


def asking(*parts, question="Why?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
