"""The demo's command, its API route, and what it keeps for visitors."""

import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect

from parallelvlm import ParallelVLMError, VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.demos import decoders, visits
from parallelvlm.demos.job import Job
from parallelvlm.demos.screen import Screen
from parallelvlm.demos.service import MODEL
from parallelvlm.demos.settings import Settings
from parallelvlm.demos.tasks import Answering
from parallelvlm.engine import core

from support.browsing import PATIENCE_SECONDS, Visitor, chromium, free_port, service_for, shown, until

LENGTH = {"max_new_tokens": 24}
SETTINGS = Settings(None, "", "", "none", 0.1, 24, 0.0, "")


@pytest.fixture(scope="module")
def server(smol, tmp_path_factory):
    """The command itself, with no CPU kernels."""
    folder = tmp_path_factory.mktemp("demo")
    flags = ["--model", smol, "--max-new-tokens=24", "--max-upload-mb=1"]
    command = [sys.executable, "-m", "parallelvlm", "demo", *flags]
    environment = os.environ | {"TMPDIR": str(folder), "PARALLELVLM_KERNELS": "pytorch"}
    environment["GRADIO_SERVER_PORT"] = str(free_port())
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/", line)))
            yield SimpleNamespace(address=address, folder=folder)
        finally:
            process.terminate()
            try:
                log = process.communicate(timeout=PATIENCE_SECONDS)[1]
            finally:
                process.kill()
    assert ("Traceback" not in log, list(folder.glob("parallelvlm-demo-*"))) == (True, []), log


@pytest.fixture(scope="module")
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none")


@pytest.fixture
def service(smol, tmp_path):
    with service_for(smol, tmp_path) as service:
        yield service


@pytest.mark.slow
def test_the_page_offers_neither_locate_nor_fast_where_they_would_do_nothing(server, plain, clip):
    with chromium() as browser:
        guest = Visitor(browser, server.address)
        guest.open()
        guest.upload(clip)
        guest.ask("Why?")
        assert shown(guest.answer(0)) == shown(plain.generate(clip, "Why?", **LENGTH))
        expect(guest.page.locator("#promise")).to_contain_text("token for token")
        assert not re.search("Locate|Boxes|Fast", guest.page.locator("body").inner_text())


@pytest.mark.slow
def test_two_clients_of_the_api_at_once(server, plain, clip, other_clip, tmp_path):
    def ask(path):
        patient = {"timeout": PATIENCE_SECONDS}  # httpx would give up after 5 seconds
        with closing(Client(server.address, verbose=False, analytics_enabled=False, httpx_kwargs=patient)) as client:
            return client.predict(handle_file(path), "Why?", api_name="/ask")

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(ask, [clip, other_clip]))
    assert answers == [plain.generate(path, "Why?", **LENGTH).text for path in (clip, other_clip)]
    assert answers[0] != answers[1]
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(AppError, match=r"^empty\.mp4 is empty"):
        ask(tmp_path / "empty.mp4")
    (tmp_path / "large.mp4").write_bytes(bytes(2 << 20))
    with pytest.raises(ValueError, match="maximum file size"):
        ask(tmp_path / "large.mp4")


@pytest.mark.families("llava", "qwen2_5")
def test_only_a_family_that_was_trained_to_locate_may(checkpoint, family, tmp_path):
    with service_for(checkpoint(family), tmp_path) as service:
        assert (service.writers, bool(service.shapes)) == (([MODEL], True) if "qwen" in family else ([], False))


def test_only_the_drafters_that_are_loaded_are_offered(service, smol, tmp_path):
    assert set(service.info.drafters) == {"auto", "self", "quantized", "lookup", "none"}
    with service_for(smol, tmp_path, f"--draft-model={smol}") as other:
        assert set(other.info.drafters) - set(service.info.drafters) == {"small"}


def test_a_demo_that_starts_fast_loads_the_exact_model_once_and_when_asked(smol, clip, tmp_path):
    with service_for(smol, tmp_path, "--precision=fast") as service:
        assert service.defaults.precision == "fast"
        said = []
        for precision, loads in [("fast", 0), ("exact", 1), ("exact", 1)]:
            decoder = service.decoders.get(SETTINGS._replace(precision=precision), said.append)
            assert bool(decoder.generate(clip, "Why?", max_new_tokens=1).stats.lossy) == (precision == "fast")
            assert said == ["Loading the model for Exact. This happens only once."] * loads


def test_on_an_accelerator_the_race_needs_no_second_copy_of_the_model(smol, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "_shares_weights", lambda _: True)
    with service_for(smol, tmp_path) as service:
        monkeypatch.delattr("parallelvlm.models.loading.AutoModelForImageTextToText")
        service.race(job := Job(), str(clip), "Why?", SETTINGS)
    ours, stock = (named.run.token_ids for named in job.runs)
    assert ours == stock


@pytest.mark.filterwarnings("ignore:.*changes nothing here")
def test_an_exact_answer_is_never_passed_off_as_fast(service, clip, monkeypatch):
    monkeypatch.setenv("PARALLELVLM_KERNELS", "pytorch")
    with pytest.raises(ParallelVLMError, match="Fast changes nothing"):
        service.answer(Job(), service.visits["a"], str(clip), "Why?", SETTINGS._replace(precision="fast"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": "start"}, "From must be seconds or a time such as 1:30, and not 'start'."),
        ({"end": "-1"}, "To must be seconds or a time such as 1:30, and not '-1'."),
        ({"start": "1:00", "end": "59"}, "From (1:00) must come before To (59)."),
        ({"start": None, "end": "0"}, "From (0:00) must come before To (0)."),
        ({"num_frames": "0"}, "Frames must be a whole number from 1 to 64, and not 0."),
        ({"num_frames": "2.5"}, "Frames must be a whole number from 1 to 64, and not '2.5'."),
        ({"keep_ratio": None}, "Keep ratio must be a number from 0 to 1."),
        ({"max_new_tokens": 1025}, "Length must be a whole number from 1 to 1,024, and not 1025."),
        ({"temperature": float("nan")}, "Temperature must be a number from 0 to 2, and not nan."),
        ({"seed": "-1"}, "Seed must be a whole number from 0 to 18,446,744,073,709,551,615, and not -1."),
    ],
)
def test_a_bad_setting_is_named_as_its_field_is(changes, message):
    with pytest.raises(ParallelVLMError, match=re.escape(message)):
        Settings.typed(*SETTINGS._replace(**{"num_frames": "8"} | changes)).check(64, 1024)


def test_only_so_many_videos_stay_encoded_and_no_conversation_is_lost(service, plain, clip, other_clip):
    first, second = service.visits["a"], service.visits["b"]
    for visit, path, question in [(first, clip, "Why?"), (second, other_clip, "Why?"), (first, clip, "And?")]:
        service.answer(Job(), visit, str(path), question, SETTINGS)
        assert [bool(each.chat) for each in (first, second)] == [each is visit for each in (first, second)]
    wanted = plain.chat(clip).ask(["Why?", "And?"], **LENGTH)
    assert [answer.token_ids for _, answer, _ in first.turns] == [each.token_ids for each in wanted]


def test_only_an_upload_that_no_one_else_has_is_deleted(service, clip, tmp_path):
    (example := tmp_path / "ball.mp4").touch()
    service.visits.spare_examples()
    (upload := tmp_path / "mine.mp4").touch()
    service.visits.set_video(service.visits["b"], str(upload))
    for path in (example, clip, upload, None):
        service.visits.set_video(service.visits["a"], path and str(path))
    assert upload.exists()
    service.visits.leave("b")
    assert (example.exists(), clip.exists(), upload.exists()) == (True, True, False)


def test_a_duplicated_tab_takes_the_job_and_each_tab_then_has_a_chat_of_its_own(service, plain, clip):
    kept, path = service.visits, str(clip)
    visit = kept["first"]
    visit.path, visit.screen = path, Screen(player="<video>")
    service.answer(Job(), visit, path, "Why?", SETTINGS)
    kept.begin(visit, task := Answering(service, visit, path, "And?", SETTINGS))
    kept.resume("second", ["never heard of", "first"])
    assert (kept["first"].task, kept["second"].task) == (None, task)
    task.work()
    service.answer(Job(), kept["first"], path, "So?", SETTINGS)
    for name, question in {"first": "So?", "second": "And?"}.items():
        wanted = plain.chat(clip).ask(["Why?", question], **LENGTH)
        assert [answer.token_ids for _, answer, _ in kept[name].turns] == [each.token_ids for each in wanted]


def test_a_visit_ends_by_itself_once_it_is_disconnected_and_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(visits, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(visits, "GRACE_SECONDS", -1)
    kept = visits.Visits(1, tmp_path)
    for name in ("idle", "gone"):
        (tmp_path / name).touch()
        kept.set_video(kept[name], str(tmp_path / name))
    kept.disconnect("gone")
    until(lambda: not (tmp_path / "gone").exists())
    assert (tmp_path / "idle").exists()
    kept.close()


def test_visitors_answers_run_as_one_batch_and_a_race_runs_alone(smol, plain, clip, other_clip, tmp_path, monkeypatch):
    sizes, verify, meeting = [], core.verify, threading.Barrier(2, timeout=PATIENCE_SECONDS)
    monkeypatch.setattr(core, "verify", lambda stack, batch: sizes.append(len(batch)) or verify(stack, batch))
    jobs, running = [Job(), Job(), Job()], []

    def answer(job, visit, path):
        def on_progress(progress, report=job.on_progress):
            report(progress)
            if progress[:2] == ("decode", 1):
                meeting.wait()

        running.append(job)
        job.on_progress = on_progress
        service.answer(job, visit, str(path), "Why?", SETTINGS._replace(max_new_tokens=200))
        running.remove(job)

    with service_for(smol, tmp_path, "--cached-videos=3") as service:
        visits_, seen = [service.visits["a"], service.visits["b"]], []
        for job, *each in zip(jobs, visits_, (clip, other_clip), strict=False):
            service.start(job, partial(answer, job, *each))
        until(lambda: len(running) == 2 or sizes)
        service.start(jobs[2], lambda: seen.append(list(running)), alone=True)
        until(lambda: all(job.ended.is_set() for job in jobs))
        answers = [visit.turns[0][1].token_ids for visit in visits_]
    assert ([job.problem for job in jobs], seen, max(sizes)) == ([""] * 3, [[]], 2)
    wanted = [plain.generate(path, "Why?", max_new_tokens=200).token_ids for path in (clip, other_clip)]
    assert answers == wanted


def test_stop_takes_a_job_out_of_the_queue_at_once(service):
    first, second, calls = Job(), Job(), []
    service.start(first, partial(first.stop.wait, PATIENCE_SECONDS))
    service.start(second, partial(calls.append, "work"), then=partial(calls.append, "then"))
    second.cancel()
    assert (calls, second.ended.is_set(), first.ended.is_set()) == (["then"], True, False)
    first.cancel()


def test_any_failure_is_shown(service):
    service.start(job := Job(), lambda: 1 / 0)
    until(job.ended.is_set)
    assert job.problem == "Something went wrong: division by zero"


def test_what_keeps_it_from_starting_is_said_in_a_line(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", "--port", str(taken.getsockname()[1])]) == 2
    assert main(["demo", "--num-frames=9", "--max-frames=8"]) == 2
    monkeypatch.setattr("parallelvlm.demos.app.find_spec", lambda _: None)
    assert main(["demo"]) == 2
    busy, too_many, missing = capsys.readouterr().err.splitlines()
    assert "must be a whole number of at least 9" in too_many
    assert ("another --port" in busy, "parallelvlm[demo]" in missing) == (True, True)
    script = Path(__file__).parents[2] / "demos" / "app.py"
    assert "--share" in subprocess.check_output([sys.executable, script, "--help"], text=True)
