"""`parallelvlm watch`, and what it does with an event."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
from datetime import datetime, timezone
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from parallelvlm.cli import main
from parallelvlm.live import webhook

from support import tiny
from support.cameras import BRIGHT, DARK, flat, motion_jpeg, reply, say_yes_to_light, serving, until, write_levels

QUESTION = "Is it light?"


@pytest.fixture
def watch(smol, capsys, monkeypatch):
    say_yes_to_light(monkeypatch)
    monkeypatch.setattr(webhook, "RETRY", webhook.RETRY.new(backoff_factor=0))

    def command(*arguments):
        status = main(["watch", *map(str, arguments), "--when", QUESTION, "--model", str(smol)])
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def visit(tmp_path):
    return write_levels(tmp_path / "visit.mp4", [DARK, BRIGHT, BRIGHT, DARK])


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def body_of(handler):
    return json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))


def test_events_of_several_sources_are_appended_with_a_caption_and_a_picture(watch, smol, visit, tmp_path):
    out, folder = tmp_path / "new" / "events.jsonl", tmp_path / "pictures"
    options = ["--out", out, "--describe-prompt", "Why?", "--max-new-tokens", 5, "--snapshots", folder, "--json"]
    status, printed, err = watch(f"door={visit}", visit, *options)
    assert (status, sorted(printed.splitlines())) == (0, sorted(out.read_text().splitlines()))
    assert "door: ended, yes 7%, 4 frames, 1 static" in err
    for source in ("door", str(visit)):
        start, end = (record for record in records(out) if record["source"] == source)
        assert list(start)[:5] == ["source", "question", "kind", "time", "probability"]
        assert [(each["kind"], each["time"], each["format_version"]) for each in (start, end)] == [
            ("start", 1, 1),
            ("end", 3, 1),
        ]
        assert abs(datetime.now(timezone.utc) - datetime.fromisoformat(start["received"])).total_seconds() < 600
        picture = np.asarray(Image.open(start["snapshot"]))
        assert abs(picture.mean() - BRIGHT) < 3
    with tiny.load_plain(smol).watch(visit, window=1) as live:
        window = next(each.window for each in live.observations() if each.window.times == [1])
        assert start["description"] == window.ask("Why?", max_new_tokens=5).text.strip()
    assert len(list(folder.iterdir())) == 4

    out.write_bytes(out.read_bytes()[:-20])  # as a kill might leave it
    status, printed, _ = watch(visit, "--out", out)
    assert (status, f"at 0:01 | start: {QUESTION} (90%)" in printed) == (0, True)
    assert [json.loads(line)["kind"] for line in out.read_text().splitlines()[4:]] == ["start", "end"]


def test_a_webhook_is_retried_in_order_and_its_secrets_stay_out_of_the_output(watch, visit, monkeypatch):
    monkeypatch.setattr(webhook, "CLOSING_SECONDS", 1)
    got, statuses = [], iter([503, 503, 200, *[500] * 5])

    def respond(handler):
        got.append((body_of(handler)["kind"], handler.path, handler.headers["Authorization"]))
        reply(handler, status=next(statuses))

    with serving(respond) as server:
        monkeypatch.setenv("HOOK", f"http://me:s3cret@{server.place}/s3cret")
        status, out, err = watch(visit, "--webhook", "${HOOK}")
    login = "Basic " + base64.b64encode(b"me:s3cret").decode()
    assert got == [("start", "/s3cret", login)] * 3 + [("end", "/s3cret", login)] * 5
    assert (status, "did not get an event: it answered with status 500" in err) == (0, True)
    assert "s3cret" not in out + err


def test_a_webhook_that_hangs_holds_up_no_event_and_no_signal(watch, visit, monkeypatch):
    monkeypatch.setattr(webhook, "CLOSING_SECONDS", 0.1)
    monkeypatch.setattr(webhook, "time", SimpleNamespace(sleep=lambda _: signal.raise_signal(signal.SIGTERM)))
    with serving(lambda handler: handler.server.is_down.wait()) as server:
        status, out, err = watch(visit, "--webhook", f"http://{server.place}/")
    assert (status, len(out.splitlines()), "has not got the last events (2)" in err) == (0, 2, True)


def test_a_source_that_fails_does_not_stop_the_others_or_show_its_password(watch, visit, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "s3cret")
    with serving(lambda handler: reply(handler, status=403)) as server:
        addresses = [f"http://{server.place}/${{PASSWORD}}", *(f"http://{server.place}/?s3cret={n}" for n in (1, 2))]
        status, out, err = watch(*addresses, visit, "--json")
        assert watch(addresses[0])[0] == 2
    assert (status, len(out.splitlines()), err.count("error: cannot watch"), "s3cret" in err) == (1, 2, 3, False)
    assert "/?*** #3: failed" in err


def test_a_snapshot_that_cannot_be_saved_loses_no_event(watch, visit, tmp_path, monkeypatch):
    monkeypatch.setattr("parallelvlm.live.records.LONGEST_STEM", 1000)
    status, out, err = watch(f"{'long' * 80}={visit}", "--snapshots", tmp_path / "pictures")
    assert (status, len(out.splitlines()), err.count("an event has no snapshot")) == (0, 2, 2)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--out", "{visit}"], "something other than events"),
        (["--out", "{folder}"], "not a regular file"),
        (["--snapshots", "{visit}"], "cannot make the folder"),
        (["--webhook", "ftp://me:s3cret@host/"], "http or https"),
        (["--threshold", "1.5"], "threshold must be"),
        (["--window", "0"], "window must be"),
        (["--describe-prompt", " "], "some text"),
        (["rtsp://a:${UNSET_PASSWORD}@cam/"], "UNSET_PASSWORD is not set"),
        (["missing.mp4"], "cannot read missing.mp4"),
        (["-", "a=-"], "only one source"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(watch, visit, monkeypatch, arguments, problem):
    monkeypatch.delattr("parallelvlm.console.arguments.open_checkpoint")
    before = visit.read_bytes()
    places = {"{visit}": visit, "{folder}": visit.parent}
    status, _, err = watch(visit, *(places.get(each, each) for each in arguments))
    assert (status, problem in err, "s3cret" in err, visit.read_bytes()) == (2, True, False, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(watch, tmp_path, number):
    out, usual = tmp_path / "events.jsonl", signal.getsignal(number)

    def stop():
        until(lambda: out.exists() and out.read_text())
        os.kill(os.getpid(), number)

    threading.Thread(target=stop).start()
    with serving(motion_jpeg(lambda: flat(BRIGHT))) as server:
        status, printed, _ = watch(f"http://{server.place}/", "--out", out)
    assert (status, len(printed.splitlines()), len(records(out)), signal.getsignal(number)) == (0, 1, 1, usual)


@pytest.mark.slow
def test_a_kill_loses_no_event_that_was_printed(smol, visit, tmp_path):
    out, data = tmp_path / "events.jsonl", write_levels(tmp_path / "a.ts", [DARK] * 5).read_bytes()
    command = [sys.executable, "-m", "parallelvlm", "watch", "-", "--model", smol, "--out", out, "--json"]
    command += ["--threshold", "1e-9", *(word for number in range(20) for word in ("--when", f"Is it {number}?"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(data)
        printed = process.stdout.readline()
        process.kill()
        printed += process.stdout.read()
    assert json.loads(printed.splitlines()[0])["source"] == "stdin"
    assert out.read_bytes().startswith(printed)
