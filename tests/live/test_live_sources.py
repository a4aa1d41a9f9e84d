"""Each kind of source, on the loopback: its frames, its failures, and its secrets."""

import base64
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager
from itertools import count

import av
import pytest

from parallelvlm import VideoError, load_video
from parallelvlm.errors import OptionError
from parallelvlm.live import files, receiving, sources, stream_watcher
from parallelvlm.live.address import as_url, public_name, with_variables
from parallelvlm.options.live import WatchOptions

from support import clips, tiny
from support.cameras import (
    BRIGHT,
    DARK,
    HOST,
    flat,
    free_port,
    motion_jpeg,
    reply,
    say_yes_to_light,
    serving,
    until,
    write_levels,
)

PASSWORD = "s3cret/p@ss#?"


@pytest.fixture
def plain(smol, monkeypatch):
    say_yes_to_light(monkeypatch)
    monkeypatch.setattr(receiving, "FIRST_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(receiving, "LAST_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(sources, "PROBE_SECONDS", 3)
    monkeypatch.setattr(files, "FRESH_SECONDS", 0.2)
    monkeypatch.setattr(files, "IDLE_SECONDS", 0.2)
    monkeypatch.delenv("http_proxy", raising=False)
    return tiny.load_plain(smol)


def shown(live):
    """The number and the time of each window's newest frame, to the source's end."""
    return [(clips.numbers(each.window.video)[-1], each.window.times[-1]) for each in live.observations()]


def whole_error(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://cam:554/live", "rtsp://cam:554/live"),
        (f"rtsp://admin:{PASSWORD}@cam/live", "rtsp://***@cam/live"),
        ("rtsp://admin:two words@cam/live", "rtsp://***@cam/live"),
        ("http://cam/video?user=admin&pwd=x", "http://cam/video?***"),
        ("http://cam/video?pwd=x@y", "http://***"),
        ("http://admin:x@cam/video?pwd=x@y", "http://***"),
        ("rtsp://cam/user=admin&password=x&channel=1", "rtsp://cam/user=admin&password=***&channel=1"),
        ("rtsp://cam/\x1b[2J", "rtsp://cam/\\x1b[2J"),
    ],
)
def test_a_name_has_no_secret(address, name):
    assert public_name(address) == name


def test_a_pasted_password_is_escaped_and_a_port_is_not_taken_for_one(monkeypatch):
    assert as_url("RTSP://admin:a/b@c%40@cam:554/x") == "rtsp://admin:a%2Fb%40c%40@cam:554/x"
    assert as_url("http://admin:a@cam/x?mail=a@b") == "http://admin:a@cam/x?mail=a@b"
    with pytest.raises(VideoError, match="write that one as %40"):
        as_url("http://admin:a@cam/x@b")
    assert as_url("http://cam:80/x?mail=a@b") == "http://cam:80/x?mail=a@b"
    monkeypatch.setenv("SECRET", "1/%41")
    assert as_url(with_variables("rtsp://a:${SECRET}@cam/${SECRET}")) == "rtsp://a:1%2F%2541@cam/1/%41"
    with pytest.raises(OptionError, match="UNSET_SECRET is not set"):
        with_variables("${UNSET_SECRET}")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("file:///etc/hosts", "cannot be watched"),
        ("concat://a|b", "cannot be watched"),
        ("rtsp://", "not a valid address"),
        ("missing.mp4", "cannot read missing.mp4"),
        ("rtsp:/admin:two s3cret words@cam/live", "an address begins like"),
        ("cam/video?user=a&pwd=s3cret", "an address begins like"),
        (__file__, "is not a video"),
        (os.path.dirname(__file__), "is a directory"),  # noqa: PTH120
        (987, "cannot read /dev/video987"),
        (1.5, "a source is"),
    ],
)
def test_what_cannot_be_watched_is_refused_at_once(plain, source, problem):
    with pytest.raises(VideoError, match=problem) as caught:
        plain.watch(source)
    assert "s3cret" not in str(caught.value)


def test_only_watch_opens_an_address(plain):
    requests = []
    with serving(requests.append) as server:
        for call in (load_video, plain.prepare):
            with pytest.raises(VideoError, match="is an address"):
                call(f"http://{server.place}/a.mp4")
    assert not requests


def test_motion_jpeg_with_a_password_is_timed_by_arrival_and_survives_a_restart_at_another_size(plain, caplog):
    scene, port, login = [flat(DARK)], free_port(), base64.b64encode(f"admin:{PASSWORD}".encode()).decode()

    def respond(handler):
        if handler.headers["Authorization"] != f"Basic {login}":
            return reply(handler, status=401, WWW_Authenticate='Basic realm="camera"')
        return motion_jpeg(lambda: scene[0])(handler)

    with plain.watch(f"http://admin:{PASSWORD}@{HOST}:{port}/video", fps=10) as live:
        events = live.events("Is it light?")
        until(lambda: "cannot connect to http://***@" in caplog.text)
        with serving(respond, port):
            until(lambda: live.status.delay)
            scene[0] = flat(BRIGHT)
            start = next(events)
        until(lambda: live.status.state == "reconnecting")
        with pytest.warns(UserWarning, match="is reconnecting, so the answer is about"):
            live.ask("Why?", max_new_tokens=1)
        time.sleep(1)
        scene[0] = flat(DARK, (32, 32))
        with serving(respond, port):
            end = next(events)
            assert (live.video.size, live.status.reconnections) == ((32, 32), 1)
    assert (start.kind, end.kind, end.time - start.time > 1) == ("start", "end", True)
    assert ("lost http://***@" in caplog.text, "s3cret" in caplog.text) == (True, False)


@pytest.mark.parametrize(("status", "problem"), [(401, "401"), (403, "403"), (200, "is not a video")])
def test_a_wrong_password_or_a_page_ends_the_watch_without_showing_the_address(plain, status, problem):
    with serving(lambda handler: reply(handler, b"<html>Hello</html>", status)) as server:
        address = f"http://admin:{PASSWORD}@{server.place}/?key={'s3' + 'cret'}"
        with plain.watch(address) as live:
            for call in (lambda: list(live.events("Is it?")), lambda: live.ask("Why?")):
                with pytest.raises(VideoError, match=problem) as caught:
                    call()
                assert "s3cret" not in whole_error(caught.value)
                assert caught.value.__context__ is None


def test_tries_come_further_and_further_apart(monkeypatch):
    pauses, stop = [], threading.Event()
    monkeypatch.setattr(stop, "wait", lambda seconds: pauses.append(seconds) or len(pauses) == 7)
    source = sources.NetworkSource(f"tcp://{HOST}:{free_port()}", WatchOptions())
    receiving.Receiver(source, WatchOptions(), None, stop).run()
    assert pauses == [0.5, 1, 2, 4, 8, 15, 15]


def test_a_source_that_goes_quiet_is_reported_and_a_question_does_not_wait_for_ever(plain, monkeypatch, caplog):
    monkeypatch.setattr(stream_watcher, "QUIET_SECONDS", 0.5)
    scene = [None]
    with serving(motion_jpeg(lambda: scene[0])) as server, plain.watch(f"http://{server.place}/", fps=10) as live:
        with pytest.raises(VideoError, match="no frame yet"):
            live.ask("Why?")
        scene[0] = flat(DARK)
        until(lambda: live.status.delay)
        caplog.clear()
        scene[0] = None
        until(lambda: "has gone quiet" in caplog.text and live.status.state == "quiet")
        scene[0] = flat(DARK)
        until(lambda: "is sending again" in caplog.text and live.status.state == "watching")


def playlist(names, first=0, has_ended=False):
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", f"#EXT-X-MEDIA-SEQUENCE:{first}"]
    lines += [f"#EXTINF:1,\n{name}" for name in names] + ["#EXT-X-ENDLIST"] * has_ended
    return "\n".join([*lines, ""]).encode()


def segment(folder, number):
    return clips.write(folder / f"{number}.ts", range(10 * number, 10 * number + 10), first=10 * number).read_bytes()


def test_live_hls_begins_at_its_newest_segment_and_goes_on(plain, tmp_path):
    newest, asked = count(5), []

    def respond(handler):
        asked.append(name := handler.path[1:])
        if name.endswith(".ts"):
            return reply(handler, segment(tmp_path, int(name[:-3])))
        return reply(handler, playlist([f"{number}.ts" for number in range(next(newest) + 1)]))

    with serving(respond) as server, plain.watch(f"http://{server.place}/live.m3u8", window=1) as live:
        windows = (each.window for each in live.observations())
        window = next(window for window in windows if window.times[-1] >= 2)
    assert clips.numbers(window.video)[0] >= 70
    assert "4.ts" not in asked


@pytest.mark.parametrize("name", ["a.m3u8", "a.ts"])
def test_a_finished_video_at_an_address_is_a_recording(plain, tmp_path, name):
    bodies = {f"/{number}.ts": segment(tmp_path, number) for number in range(1, 7)}
    bodies |= {"/a.ts": b"".join(bodies.values()), "/a.m3u8": playlist([name[1:] for name in bodies], has_ended=True)}
    with (
        serving(lambda handler: reply(handler, bodies[handler.path])) as server,
        plain.watch(f"http://{server.place}/{name}", window=1) as live,
    ):
        until(lambda: live.window.times[-1] >= 1)
        assert shown(live) == [(10 * second + 10, second) for second in range(6)]


def test_a_playlist_cannot_lead_to_a_file(plain, tmp_path):
    segment(tmp_path, 0)
    body = playlist([(tmp_path / "0.ts").as_uri()], has_ended=True)
    with serving(lambda handler: reply(handler, body)) as server, plain.watch(f"http://{server.place}/a.m3u8") as live:
        until(lambda: live.status.state == "ended" or live._watcher._receiver.problem or live.status.sampled)
        assert not live.status.sampled


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_checked_unless_that_is_turned_off(plain, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=camera -keyout {key} -out {certificate}"
    subprocess.run(making.split(), check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with serving(motion_jpeg(lambda: flat(DARK)), context=context) as server:
        with plain.watch(f"https://{server.place}/") as live:
            until(lambda: live._watcher._receiver.problem or live.status.sampled)
            assert "certificate" in live._watcher._receiver.problem
        with plain.watch(f"https://{server.place}/", verify_tls=False) as live:
            assert live.video.size == (48, 64)


def test_udp_survives_a_jump_of_the_clock(plain, tmp_path):
    port, done = free_port(socket.SOCK_DGRAM), threading.Event()
    data = clips.write(tmp_path / "a.ts", range(9000, 9030)).read_bytes()

    def send():
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not done.wait(0.2):  # its stamps begin again each time
                for start in range(0, len(data), 1316):
                    sender.sendto(data[start : start + 1316], (HOST, port))

    (thread := threading.Thread(target=send)).start()
    try:
        with plain.watch(f"udp://{HOST}:{port}") as live:
            times = next(each.window.times for each in live.observations() if each.window.times[-1] > 8)
            assert (times == sorted(times), times[-1] < 600, live.status.reconnections) == (True, True, 0)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("kind", ["descriptor", "buffered", "named"])
def test_a_pipe_is_read_as_its_bytes_come_and_to_its_end(plain, tmp_path, kind):
    data, path = write_levels(tmp_path / "a.ts", [BRIGHT] * 4 + [DARK] * 4).read_bytes(), tmp_path / "pipe"
    os.mkfifo(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", -1 if kind == "buffered" else 0) as reader:
        os.set_blocking(reader.fileno(), True)
        with path.open("wb", 0) as writer, plain.watch(path if kind == "named" else reader, window=1) as live:
            events = live.events("Is it light?")
            writer.write(data[: len(data) // 2])
            assert next(events).kind == "start"
            writer.write(data[len(data) // 2 :])
            writer.close()
            assert ([event.kind for event in events], live.status.state) == (["end"], "ended")


def test_a_silent_pipe_can_be_closed_and_a_change_of_size_in_one_is_followed(plain, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as silent:
        for source in (path, silent.stdout):
            with plain.watch(source) as live:
                reader = live._watcher._receiving
            reader.join(60)
            assert not reader.is_alive()

    def doubled(picture):
        return av.VideoFrame.from_ndarray(picture.repeat(2, 0).repeat(2, 1))

    parts = clips.write(tmp_path / "a.ts", range(30)), clips.write(tmp_path / "b.ts", range(30, 50), store=doubled)
    with plain.watch(path) as live:
        observations = live.observations()
        path.write_bytes(b"".join(part.read_bytes() for part in parts))
        assert list(observations)[-1].window.video.size == (96, 128)


@pytest.mark.parametrize(("name", "muxing"), [("a.ts", {}), ("a.mkv", {"live": "1", "cluster_time_limit": "500"})])
def test_a_growing_recording_is_watched_from_its_present_end(plain, tmp_path, caplog, name, muxing):
    data = clips.write(tmp_path / f"whole-{name}", range(200), **muxing).read_bytes()
    with (tmp_path / name).open("wb", 0) as recorder:
        recorder.write(data[: len(data) // 2])
        live = plain.watch(tmp_path / name, window=1)
        observations = live.observations()
        time.sleep(3 * files.IDLE_SECONDS)  # a recorder that has it open may pause
        recorder.write(data[len(data) // 2 :])
    with live:
        seen = [(clips.numbers(each.window.video)[0], each.window.times[0]) for each in observations]
    assert 70 < seen[0][0] < seen[-1][0] > 188
    assert [number / 10 for number, _ in seen] == pytest.approx([seconds for _, seconds in seen])
    assert "is still being written, so it is watched from 0:" in caplog.text


def test_a_recorder_that_starts_its_file_anew_is_followed(plain, tmp_path):
    dark, bright = (write_levels(tmp_path / f"{level}.ts", [level] * 6).read_bytes() for level in (DARK, BRIGHT))
    with (tmp_path / "a.ts").open("wb", 0) as recorder, plain.watch(tmp_path / "a.ts", window=1) as live:
        events = live.events("Is it light?")
        recorder.write(dark)
        until(lambda: live.status.delay)
        recorder.seek(recorder.truncate(0))
        until(lambda: live.status.state == "reconnecting")
        recorder.write(bright)
        assert next(events).kind == "start"


def test_a_file_that_another_process_writes_is_growing_whatever_its_header_says(tmp_path):
    mkv, mp4 = (clips.write(tmp_path / name).read_bytes() for name in ("a.mkv", "a.mp4"))
    with (path := tmp_path / "recording").open("wb") as file:
        recorder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with recorder:
        for begun in (b"", mkv[:2000], mp4[:32]):
            path.write_bytes(begun)
            assert files.is_growing(path)
        path.write_bytes(mp4[:2000])
        with pytest.raises(VideoError, match="cannot be read until it is finished"):
            files.is_growing(path)


def test_a_file_that_has_just_been_finished_is_a_recording(plain, tmp_path):
    with plain.watch(clips.write(tmp_path / "a.ts", [*range(20), *range(9000, 9020)]), window=1) as live:
        assert shown(live) == [(0, 0), (10, 1), (20, 2), (30, 3)]


def test_a_local_camera_is_opened_as_a_device(plain, monkeypatch, clip):
    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *given, **named: opened.append((given[0], named["format"])) or real(clip))
    monkeypatch.setattr("sys.platform", "linux")
    with plain.watch(os.devnull) as live:
        assert (live.video.size, opened[0]) == ((80, 112), (os.devnull, "v4l2"))


@contextmanager
def rtsp_camera(folder, port, levels):
    """mediamtx, which FFmpeg feeds at the video's own pace."""
    (settings := folder / "mediamtx.yml").write_text(
        f"rtspAddress: {HOST}:{port}\nrtspTransports: [tcp]\nrtmp: no\nhls: no\nwebrtc: no\nsrt: no\n"
        "authInternalUsers:\n- {user: any, permissions: [{action: publish}]}\n"
        "- {user: admin, pass: 'p@ss#', permissions: [{action: read}]}\npaths: {all_others: }\n"
    )
    video, stop = write_levels(folder / "a.mp4", levels), threading.Event()

    def publish():
        until(lambda: socket.socket().connect_ex((HOST, port)) == 0)
        with (
            av.open(video) as given,
            av.open(f"rtsp://{HOST}:{port}/door", "w", "rtsp", {"rtsp_transport": "tcp"}) as out,
        ):
            stream = out.add_stream_from_template(given.streams.video[0])
            for packet in given.demux():
                if packet.dts is None or stop.wait(0.1):
                    break
                packet.stream = stream
                out.mux(packet)

    with subprocess.Popen(["mediamtx", settings], stdout=subprocess.DEVNULL, cwd=folder) as server:
        (thread := threading.Thread(target=publish)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx")
def test_events_from_an_rtsp_server_go_on_after_it_is_killed_and_restarted(plain, tmp_path):
    port = free_port()
    with plain.watch(f"rtsp://admin:p@ss#@{HOST}:{port}/door", window=1) as live:
        events = live.events("Is it light?")
        with rtsp_camera(tmp_path, port, [DARK] * 3 + [BRIGHT] * 60):
            start = next(events)
            with plain.watch(f"rtsp://admin:wrong@{HOST}:{port}/door") as other, pytest.raises(VideoError, match="401"):
                other.ask("Why?")
        with rtsp_camera(tmp_path, port, [BRIGHT] * 3 + [DARK] * 60):
            end = next(events)
        assert (start.kind, end.kind, end.time > start.time + 2, live.status.reconnections) == ("start", "end", True, 1)
