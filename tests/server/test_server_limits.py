"""What the server refuses, and what one client cannot do to the others."""

import asyncio
import gc
import json
import socket
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest

from parallelvlm import Stream, VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.engine.core import Engine
from parallelvlm.options import FrameOptions
from parallelvlm.server.errors import ApiError
from parallelvlm.server.fetch import Fetcher
from parallelvlm.server.options import ServerOptions

from support import tiny
from support.serving import asking, data_url, serving, video_part, wait_until

LONG = {"messages": asking(), "max_tokens": 1500, "ignore_eos": True}


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


def refused(response, problem, status=400):
    error = response.json()["error"]
    assert (response.status_code, list(error)) == (status, ["message", "type", "param", "code"]), error
    assert problem in error["message"]
    return error


def schema(given):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": given}}}


def test_bad_requests_are_refused_by_name(library, clip):
    unsupported = {"made_up": 1, "modalities": ["audio"], "use_beam_search": True, "verbosity": "low"}
    invalid = {"n": 0, "temperature": -1, "top_p": 2, "max_tokens": "5", "stop": [""], "top_logprobs": 2, "seed": 0.5}
    others = [
        ({"tool_choice": "required"}, "tool_choice needs a tool"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"logit_bias": {"99999": 5}}, "logit_bias has the token id 99999"),
        ({"continue_final_message": True}, "can be only false here"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "content": "x"}]}, "must have one of the user's"),
        ({"messages": asking(question="word " * 3000)}, "the model's context holds"),
        ({"messages": asking({"type": "video", "path": str(clip)})}, "messages.0.content.0"),
        ({"media_io_kwargs": {"video": {"num_frames": 11}}}, "limit of 10"),
        ({"media_io_kwargs": {"video": {"reader": "decord"}}}, "reader is not supported"),
        ({"messages": asking(video_part(clip)), "media_io_kwargs": {"video": {"fps": 2}}}, "the limit is 10"),
        (
            {"messages": asking(video_part(clip), video_part(clip)), "media_io_kwargs": {"video": {"num_frames": 8}}},
            "16 frames; the limit is 10",
        ),
        ({"messages": asking(video_part("data:video/jpeg;base64," + "AAAA," * 20))}, "the limit is 10"),
        ({"messages": asking(video_part("data:video/mp4;base64,!"))}, "not valid base64"),
        ({"messages": asking(video_part(data_url(b"no video")))}, "messages[0].content[0] is not a video"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (schema({"type": "array", "uniqueItems": True}), "cannot be enforced"),
    ]
    with serving(library, max_frames=10) as server:
        for name, value in unsupported.items():
            assert refused(server.post(**{name: value}), f"{name} is not supported")["param"] == name
        for name, value in invalid.items():
            refused(server.post(**{name: value}), name)
        for body, problem in others:
            refused(server.post(**body), problem)
        as_json = {"Content-Type": "application/json; charset=utf-8"}
        for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'):
            refused(server.http.post("/v1/chat/completions", content=body, headers=as_json), "the body")
        refused(server.http.post("/v1/chat/completions", content=json.dumps(LONG)), "Content-Type", 415)
        assert refused(server.post(model="gpt"), "has the model tiny", 404)["code"] == "model_not_found"
        refused(server.http.get("/v1/chat/completions"), "Not Allowed", 405)
        refused(server.http.get("/v1/embeddings"), "Not Found", 404)
        with pytest.raises(openai.BadRequestError, match="is not a video"):
            server.create(video_part(data_url(b"no video")), stream=True)
        harmless = {"frequency_penalty": 0.0, "logit_bias": {}, "tools": [], "stop": None, "user": "me", "top_k": -1}
        assert server.post(**harmless).status_code == 200


def test_images_are_bounded_by_their_pixels(library, tmp_path, monkeypatch):
    monkeypatch.setattr("parallelvlm.server.media.MAX_PICTURE_PIXELS", 10_000)
    tiny.pictures(1, 1)[0].save(tmp_path / "a.png")
    image = {"type": "image_url", "image_url": {"url": data_url((tmp_path / "a.png").read_bytes(), "image/png")}}
    with serving(library) as server:
        assert server.post(image).status_code == 200
        refused(server.post(image, image), "over the limit of 10,000 pixels")
    with serving(library, frames=FrameOptions(max_pixels=1000)) as server:
        refused(server.post(image, image), "over the limit of 10,000 pixels")


def test_the_api_key(library):
    with serving(library, api_keys=("key",)) as server:
        for header in ({}, {"Authorization": "Bearer other"}, {"Authorization": "Bearer clé".encode()}):
            assert refused(server.http.get("/v1/models", headers=header), "API key", 401)["code"] == "invalid_api_key"
        refused(server.post(), "API key", 401)
        assert server.create().choices and server.http.get("/health").status_code == 200


def test_a_body_is_bounded_in_size_and_time(library):
    with serving(library, transfer_seconds=0.1) as server, server.send("{", 1000) as connection:
        assert connection.recv(100).split()[1] == b"408"
    with serving(library, max_body_mb=0.01) as server:
        with server.send("{", 10**9) as connection:
            assert connection.recv(100).split()[1] == b"413"
        pieces, as_json = iter([b" " * 6000] * 2), {"Content-Type": "application/json"}
        refused(server.http.post("/v1/chat/completions", content=pieces, headers=as_json), "limit of 0.01 MB", 413)


def test_local_files_must_be_in_the_allowed_folder(library, clip, tmp_path):
    inside, sibling = tmp_path / "media", tmp_path / "media2"
    inside.mkdir(), sibling.mkdir()
    own, other = (tiny.save_clip(folder / "a b.mp4", 1, count=2) for folder in (inside, sibling))
    (inside / "link.mp4").symlink_to(other)
    with serving(library) as server:
        refused(server.post(video_part(own.as_uri())), "needs --allowed-local-media-path")
    with serving(library, allowed_local_media_path=inside) as server:
        wanted = library.generate(own, "Why?", max_new_tokens=12).text
        assert server.create(video_part(own.as_uri())).choices[0].message.content == wanted
        outside = [other, inside / "link.mp4", inside / "../media2/a b.mp4", sibling / "gone.mp4", inside]
        for url in (*(path.as_uri() for path in outside), f"file://elsewhere{own}", f"{inside.as_uri()}/a%00"):
            refused(server.post(video_part(url)), "is not a file in the folder that the server allows")
        refused(server.post(video_part(str(own))), "must start with")


@pytest.fixture
def site(clip):
    """A web server on loopback. It has two names, and records the paths that it was asked for."""
    asked, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            away = f"http://localhost:{self.server.server_port}/secret"
            moved = {"/moved": "/clip", "/away": away, "/file": clip.as_uri(), "/loop": "/loop"}.get(self.path)
            self.send_response(302 if moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moved or "")
            self.end_headers()
            self.wfile.write({"/clip": clip.read_bytes(), "/large": bytes(2**20 + 1)}.get(self.path, b"x"))
            ended.wait(60 * (self.path == "/slow"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever).start()
        yield f"http://127.0.0.1:{web.server_port}", asked
        ended.set(), web.shutdown()


def test_fetching_needs_an_allowed_host_at_every_step(library, clip, site, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    url, asked = site
    with serving(library) as server:
        refused(server.post(video_part(f"{url}/clip")), "not in --allowed-media-domains")
    assert not asked
    with serving(library, allowed_media_domains=("127.0.0.1",), max_body_mb=1) as server:
        wanted = library.generate(clip, "Why?", max_new_tokens=12).text
        assert server.create(video_part(f"{url}/moved")).choices[0].message.content == wanted
        disguised = url.replace("127.0.0.1", "127.0.0.1@localhost") + "/secret"
        for each in (f"{url}/away", f"{url}/file", disguised):
            refused(server.post(video_part(each)), "not in --allowed-media-domains")
        refused(server.post(video_part(f"{url}/loop")), "more than 5 redirects")
        refused(server.post(video_part("http://127.0.0.1:70000/clip")), "a port that does not exist")
        refused(server.post(video_part(f"{url}/gone")), "the status is 404")
        refused(server.post(video_part(f"{url}/large")), "over the limit of 1 MB", 413)
    assert "/secret" not in asked


def test_fetching_is_bounded_in_time(site):
    async def fetch():
        options = ServerOptions("tiny", allowed_media_domains=("127.0.0.1",), transfer_seconds=0.1)
        async with httpx.AsyncClient(trust_env=False) as client:
            await Fetcher(client, options).fetch(f"{site[0]}/slow", "the video")

    with pytest.raises(ApiError, match=r"more than 0\.1 seconds"):
        asyncio.run(fetch())


@pytest.fixture
def paused(monkeypatch):
    """While it is set, no answer gets past its first token."""
    flag, decode = threading.Event(), Engine._decode
    monkeypatch.setattr(
        Engine, "_decode", lambda *given: threading.Event().wait(0.01) if flag.is_set() else decode(*given)
    )
    flag.set()
    return flag


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_frees_its_place(library, paused, stream):
    with serving(library, max_requests=2) as server:
        with server.send(json.dumps(LONG | {"n": 2, "stream": stream})):
            wait_until(lambda: server.metric("requests_running"))
            response = server.post()
            assert refused(response, "limit of 2 requests", 429) and response.headers["Retry-After"]
        wait_until(lambda: server.metric("requests_total", status="499") and not library._engine.scheduler.running)
        with server.send("{", 1000):
            wait_until(lambda: server.metric("requests_waiting"))
        wait_until(lambda: server.metric("requests_total", status="499") == 2)
        paused.clear()
        assert server.post(n=2).status_code == 200
        assert server.metric("requests_running") == server.metric("requests_waiting") == 0


def test_a_client_that_does_not_read_holds_neither_the_engine_nor_a_place(library):
    verbose = LONG | {"stream": True, "logprobs": True, "top_logprobs": 20, "n": 4, "max_tokens": 900}
    with serving(library, max_requests=4) as server, server.send(json.dumps(verbose)) as connection:
        wait_until(lambda: server.metric("generated_tokens_total") == 3600)
        assert server.post().status_code == 200
        assert connection.recv(100, socket.MSG_PEEK).startswith(b"HTTP/1.1 200")


def test_a_failure_in_the_engine_ends_only_its_request(library, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("a secret detail")

    with serving(library) as server:
        with monkeypatch.context() as patch:
            patch.setattr("parallelvlm.engine.core.conclude", fail)
            assert "secret" not in refused(server.post(), "its log has the cause", 500)["message"]
            with pytest.raises(openai.APIError, match="its log has the cause"):
                list(server.create(stream=True))
        assert server.post().status_code == 200
    assert "a secret detail" in caplog.text


def test_nothing_of_a_request_outlives_it(library, clip, monkeypatch):
    decoder, made = library.with_drafter("none"), weakref.WeakSet()
    make = Stream.__init__
    monkeypatch.setattr(Stream, "__init__", lambda stream, call: made.add(stream) or make(stream, call))
    with serving(decoder) as server:
        for body in ({}, {"stream": True}, {"n": 2, "stop": "a"}):
            assert server.post(video_part(clip), **body).status_code == 200
        wait_until(lambda: gc.collect() >= 0 and not made)


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--api-key=", "api_key must be"),
        ("--allowed-media-domains=https://example.com", "bare host names"),
        ("--allowed-local-media-path=no/such/folder", "must be a folder"),
        ("--max-requests=0", "max_requests must be"),
        ("--num-frames=300", "more than max_frames"),
        ("--port={taken}", "address already in use"),
    ],
)
def test_the_command_refuses_before_it_loads_a_model(flag, problem, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model=never/loaded", flag.format(taken=taken.getsockname()[1])]) == 2
    assert problem in capsys.readouterr().err
