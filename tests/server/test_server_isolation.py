"""What a client's pictures mean to the server, and that no client can hold up or spy on another."""

import base64
import io
import json
import sys
import threading

import pytest
from PIL import Image

from parallelvlm import VideoError, VideoSpecDecoder, load_video
from parallelvlm.cli import main
from parallelvlm.options import FrameOptions
from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.errors import ApiError
from parallelvlm.server.json_limits import MAX_DEPTH, MAX_VALUES, check_structure
from parallelvlm.video import stills
from parallelvlm.video.cancelling import check_cancelled
from parallelvlm.video.track import DecodedTrack

from support import tiny
from support.serving import asking, data_url, serving, video_part, wait_until


@pytest.fixture(scope="module")
def library(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none", device="cpu")


def encoded(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def image_part(picture, **more):
    return {"type": "image_url", "image_url": {"url": data_url(encoded(picture), "image/png"), **more}}


@pytest.fixture
def decoded(monkeypatch):
    """The size of each picture file that is decoded."""
    sizes, as_shown = [], stills.as_shown
    monkeypatch.setattr(stills, "as_shown", lambda picture: sizes.append(picture.size) or as_shown(picture))
    return sizes


def test_max_frames_lowers_the_default_and_videos_share_it(checkpoint, clip, other_clip):
    decoder = VideoSpecDecoder.from_pretrained(checkpoint("qwen3"), "none", device="cpu")
    assert len(decoder.generate(clip, "Why?", max_new_tokens=1).frame_times) == 24
    with serving(decoder, max_frames=15) as server:
        wanted = decoder.generate(clip, "Why?", num_frames=14, max_new_tokens=12, cache_salt="apart")
        assert server.create(video_part(clip), user="a").choices[0].message.content == wanted.text
        assert server.post(video_part(clip), video_part(other_clip), user="b").status_code == 200
        assert server.metric("encoded_frames_total") == 14 + (8 + 6)
        budget = {"media_io_kwargs": {"video": {"max_visual_tokens": 10}}}
        wanted = decoder.generate(clip, "Why?", max_visual_tokens=10, max_new_tokens=1).stats.prompt_tokens
        assert server.post(video_part(clip), **budget).json()["usage"]["prompt_tokens"] == wanted


def test_a_list_of_frames_keeps_them_all_at_its_rate(library):
    frames = [encoded(picture, "JPEG") for picture in tiny.pictures(1, 6)]
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)
    with serving(library, frames=FrameOptions(fps=0.2)) as server:
        for asked in ({}, {"fps": 0.5}, {"fps": 4}):
            wanted = library.generate(load_video(list(map(io.BytesIO, frames)), **asked), "Why?", max_new_tokens=12)
            reply = server.create(video_part(url), extra_body={"media_io_kwargs": {"video": asked}})
            assert (len(wanted.frame_times), reply.choices[0].message.content) == (6, wanted.text)


def test_an_answer_that_is_sent_back_gives_the_prompt_of_a_chat(library, clip):
    answer = " A red ball"  # as SmolVLM2 writes it, with a space first
    wanted = library.chat(clip, history=[("Why?", answer)]).ask("And?", max_new_tokens=12)
    turns = [*asking(video_part(clip)), {"role": "assistant", "content": answer}, {"role": "user", "content": "And?"}]
    with serving(library) as server:
        reply = server.create(messages=turns)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (wanted.stats.prompt_tokens, wanted.text)


def test_a_photo_is_decoded_once_for_all_answers_and_only_after_counting(library, decoded, monkeypatch):
    monkeypatch.setattr("parallelvlm.server.media.MAX_PICTURE_PIXELS", 20_000)
    photo, processed = image_part(tiny.pictures(1, 1)[0]), []
    kind = type(library.processor.image_processor)
    process = kind.preprocess
    monkeypatch.setattr(kind, "preprocess", lambda *given, **more: processed.append(1) or process(*given, **more))
    with serving(library, max_frames=4) as server:
        frames = "data:video/jpeg;base64," + ",".join([photo["image_url"]["url"].partition(",")[2]] * 4)
        for parts in ([photo] * 3, [photo, video_part(frames)], [video_part(photo["image_url"]["url"])] * 3):
            assert server.post(*parts).status_code == 400
        assert not decoded
        assert len(server.post(photo, n=16).json()["choices"]) == 16
    assert (len(decoded), len(processed)) == (1, 1)


def test_an_animation_is_counted_before_its_frames_are_kept(library, decoded):
    first, *rest = tiny.pictures(1, 9)
    first.save(file := io.BytesIO(), "WEBP", append_images=rest, duration=100)
    with serving(library, max_frames=4) as server:
        response = server.post(video_part(data_url(file.getvalue())), media_io_kwargs={"video": {"fps": 10}})
    assert ("the limit is 4" in response.text, len(decoded)) == (True, 1)


@pytest.mark.parametrize("name", ["cache_salt", "prompt_cache_key", "user", "safety_identifier"])
def test_reuse_is_scoped(library, name):
    def cached(**scope):
        usage = server.post(messages=asking(question="A red ball rolls over the grass"), **scope).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    with serving(library.with_drafter("none")) as server:
        found = [cached(**scope) for scope in ({name: "a"}, {name: "b"}, {}, {name: "a"})]
    assert found == [False, False, False, True]


@pytest.mark.parametrize("stage", ["__init__", "pictures"])
def test_slow_uploads_hold_up_no_one_and_stop_when_their_clients_leave(library, clip, other_clip, monkeypatch, stage):
    reading, real = set(), getattr(DecodedTrack, stage)

    def slowly(track, *given):
        source = given[0] if stage == "__init__" else track._source
        if source.head(10**6) == clip.read_bytes():
            reading.add(threading.get_ident())
            try:
                while not threading.Event().wait(0.001):
                    check_cancelled()
            finally:
                reading.remove(threading.get_ident())
        return real(track, *given)

    monkeypatch.setattr(DecodedTrack, stage, slowly)
    body = json.dumps({"messages": asking(video_part(clip))})
    with serving(library.with_drafter("none")) as server:
        with server.send(body), server.send(body), server.send(body):
            wait_until(lambda: len(reading) == 3)
            for parts in ([], [image_part(Image.new("RGB", (9, 9)))], [video_part(other_clip)]):
                assert server.post(*parts).status_code == 200
        wait_until(lambda: not reading)


def test_a_body_past_the_limits_of_structure_is_never_parsed(monkeypatch):
    monkeypatch.setattr(ChatRequest, "model_validate_json", None)
    for body, problem in [
        ({"messages": [{}] * 10**6}, "50,000 JSON values"),
        ({"metadata": [0] * (MAX_VALUES + 1)}, "50,000 JSON values"),
        ({"metadata": [""] * 10**6}, "50,000 JSON values"),
        ({"metadata": json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)}, "deeper than this server's limit of 100"),
    ]:
        with pytest.raises(ApiError, match=problem):
            ChatRequest.parse(json.dumps(body).encode())


def test_text_counts_as_one_value_whatever_it_holds():
    sly = ['\\"[{,' * MAX_VALUES, "\\", "[" * 999, '"']
    assert check_structure(json.dumps({"messages": sly}).encode()) is None
    with pytest.raises(ApiError, match="JSON values"):
        check_structure(json.dumps([*sly, [0] * MAX_VALUES]).encode())


def test_a_keyless_server_on_the_loopback_refuses_a_foreign_host(library):
    def statuses(host, **headers):
        routes = ("/v1/models", "/metrics", "/health")
        return {server.http.get(route, headers={"Host": host, **headers}).status_code for route in routes}

    with serving(library) as server:
        for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "LOCALHOST.", "host.docker.internal:8000"):
            assert statuses(host) == {200}, host
        for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:8000", "[", "10.0.0.1"):
            assert statuses(host) == {403}, host
        assert server.http.post("/v1/chat/completions", json={}, headers={"Host": "example.com"}).status_code == 403
    with serving(library, api_keys=("key",)) as server:
        assert statuses("example.com", Authorization="Bearer key") == {200}
    with serving(library, loopback_name=None) as server:
        assert statuses("example.com") == {200}


@pytest.mark.parametrize(
    "address", ["rtsp://admin:s3/cr@et@camera.invalid/live", "https://camera.invalid/a?key=s3cret"]
)
def test_an_error_does_not_repeat_the_secrets_of_an_address(address, tmp_path, capsys):
    with pytest.raises(VideoError, match=r"camera\.invalid/.* is an address") as caught:
        load_video(address)
    for command in (["batch", address, "Why?", f"--out={tmp_path / 'out'}"], ["ask", "a.mp4", "Why?", address]):
        with pytest.raises(SystemExit, match=r"^2$"):
            sys.exit(main(command))
    messages = f"{caught.value} {capsys.readouterr().err}"
    assert messages.count("camera.invalid") == 3 and "s3" not in messages and "et@" not in messages


def test_with_no_keys_each_other_machine_has_a_cache_of_its_own(library, clip):
    with serving(library) as server:

        def is_reused(address):
            server.http.headers["X-Forwarded-For"] = address  # as a proxy on this machine names its client
            return bool(server.post(video_part(clip)).json()["usage"]["prompt_tokens_details"]["cached_tokens"])

        assert list(map(is_reused, ["192.0.2.1", "192.0.2.2", "192.0.2.1"])) == [False, False, True]
