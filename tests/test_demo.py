"""The demo as its visitors meet it: a real server, headless Chromium, and `gradio_client`."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect, sync_playwright

from parallelvlm import VideoSpecDecoder
from parallelvlm.cli import main
from parallelvlm.demos import views
from parallelvlm.demos.studio import Job, Settings, Studio

LENGTH = {"max_new_tokens": 24}
MARKUP = '<img src="http://127.0.0.1:1/x.png"> ![](http://127.0.0.1:1/y.png) ${7*7} {{value}}'
# The demo itself, with its steps held back for as long as a file exists, so that no test has to race them.
SERVER = """
import os, sys, time
from parallelvlm.cli import main
from parallelvlm.demos.studio import Job
def held(job, progress, on_progress=Job.on_progress):
    on_progress(job, progress)
    while progress.done >= 3 and os.path.exists(progress.stage) and not job.stop.is_set():
        time.sleep(0.02)
Job.on_progress = held
sys.exit(main())
"""


@pytest.fixture(scope="module")
def server(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-c", SERVER, "demo", "--model", smol, "--max-new-tokens=24", "--max-upload-mb=1"]
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | {"TMPDIR": str(folder)}, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/", line)))
            yield SimpleNamespace(address=address, folder=folder)
        finally:
            process.terminate()
            try:
                log = process.communicate(timeout=60)[1]
            finally:
                process.kill()
    assert ("Traceback" not in log, list(folder.glob("parallelvlm-demo-*"))) == (True, []), log


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=40_000)
        yield playwright.chromium.launch(executable_path=path)


class Visitor:
    def __init__(self, browser, address):
        self.page, self.elsewhere = browser.new_page(), []
        self.page.route(lambda url: url.startswith("http") and not url.startswith(address), self._block)
        self.page.goto(address)
        self.status, self.answers = self.page.locator("#status .status"), self.page.locator("#chat .answer")

    def _block(self, route):
        self.elsewhere.append(route.request.url)
        route.abort()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def upload(self, path, player=True):
        if player:
            self.page.locator("#video input[type=file]").set_input_files(path)
        else:
            with self.page.expect_file_chooser() as chooser:
                self.page.locator("#file").click()
            chooser.value.set_files(path)
        expect(self.status).to_contain_text("Ready: ")

    def ask(self, question):
        self.page.locator("#question input, #question textarea").fill(question)
        self.press("Ask")

    def answer(self, number):
        expect(self.page.locator("#chat .figures").nth(number)).to_contain_text("first token")
        return self.answers.nth(number).text_content()


@pytest.fixture
def visitor(browser, server):
    made = []
    yield lambda: made.append(Visitor(browser, server.address)) or made[-1]
    for each in made:
        each.page.close()
    assert [url for each in made for url in each.elsewhere] == []


@pytest.fixture(scope="module")
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none")


def shown(answer):
    """A browser drops or rewrites these characters, which a random model does write."""
    return re.sub(r"[\s\0\ufffd]", "", str(answer))


def test_a_visit(visitor, server, plain, clip, tmp_path):
    guest, chat = visitor(), plain.chat(clip)
    page = guest.page
    expect(page.get_by_label("Seed")).to_be_hidden()
    guest.ask("Why?")
    expect(guest.status).to_contain_text("Add a video first")

    (bad := tmp_path / "holiday.mp4").write_text("<html>")
    guest.upload(bad, player=False)
    guest.ask("Why?")
    expect(guest.status).to_have_text("holiday.mp4 is not a video")

    guest.upload(clip)  # in a codec that the browser cannot show
    (hold := server.folder / "vision").touch()
    guest.ask("Why?")
    expect(guest.status).to_contain_text("Encoding frames: 3 of 8")
    expect(page.locator("#frames figcaption")).to_have_count(8)
    guest.press("Stop")
    expect(guest.status).to_have_text("Stopped.")

    hold = hold.rename(server.folder / "decode")
    guest.press("Ask")
    expect(guest.answers).to_have_text(re.compile(r"\S"))
    so_far, wanted = guest.answers.text_content(), chat.ask("Why?", **LENGTH)
    hold.unlink()
    assert shown(guest.answer(0)) == shown(wanted) != shown(so_far)
    assert shown(wanted).startswith(shown(so_far))

    hold.touch()
    guest.ask("Never mind.")
    expect(guest.answers.nth(1)).to_have_text(re.compile(r"\S"))
    guest.press("Stop")
    expect(page.locator("#chat .figures").nth(1)).to_contain_text("stopped")
    hold.unlink()

    (server.folder / "vision").touch()  # a follow-up would wait here if it encoded the video again
    guest.ask(MARKUP)
    assert shown(guest.answer(2)) == shown(chat.ask(MARKUP, **LENGTH))
    (server.folder / "vision").unlink()
    assert (page.locator("#chat .question").nth(2).text_content(), page.locator("#chat img").count()) == (MARKUP, 0)

    guest.press("Race")
    expect(page.locator("#race .verdict")).to_have_text(f"The tokens are equal: all {len(wanted.token_ids)}.")
    expect(page.locator("#race")).to_contain_text(re.compile(r"speed-up\d+\.\d\u00d7"))


def test_settings_and_an_example(visitor):
    guest = visitor()
    for _ in range(2):  # reloading is leaving, which must not delete the example
        guest.page.reload()
        guest.page.get_by_text("A bouncing ball").click()
        expect(guest.status).to_contain_text("Ready: ball.mp4")
    guest.page.get_by_role("button", name="Settings").click()
    guest.page.get_by_label("From", exact=True).fill("soon")
    guest.press("Ask")
    expect(guest.status).to_contain_text("start must be seconds")
    for label, value in {
        "From": "0:01",
        "number input for Frames": "3",
        "number input for Temperature": "1",
        "Seed": "7",
    }.items():
        guest.page.get_by_label(label, exact=True).fill(value)
    guest.page.get_by_label("Drafter").click()
    guest.page.get_by_role("option", name="self").click()
    guest.press("Ask")
    expect(guest.page.locator("#chat .figures")).to_contain_text("drafter self · seed 7")
    expect(guest.page.locator("#frames figcaption")).to_have_text(["0:01.0", re.compile(r"0:02\.[45]"), "0:03.9"])
    expect(guest.page.locator("#frames")).to_contain_text("for drafting: 5 of 48")
    assert guest.page.locator("#chat .drafted").count() > 0


def test_a_box_and_a_path_are_drawn_where_they_were_located(visitor, plain, clip):
    guest = visitor()
    page = guest.page
    guest.upload(clip)
    page.get_by_role("button", name="Boxes and paths").click()
    guest.press("Locate")
    expect(guest.status).to_have_text("Say what to locate first.")
    page.get_by_label("What to locate").fill("the ball")
    guest.press("Locate")
    expect(page.locator("#found")).to_contain_text(re.compile(r"(?<!not )verified"))
    frame = page.locator("#found img").bounding_box()
    box = page.locator("#found rect").evaluate(
        "rect => (b => [b.x, b.y, b.x + b.width, b.y + b.height])(rect.getBBox())"
    )
    drawn = [edge / side for edge, side in zip(box, [frame["width"], frame["height"]] * 2, strict=True)]
    assert drawn == pytest.approx(
        [value for corner in plain.locate(clip, "the ball").points for value in corner], abs=0.01
    )
    page.get_by_label("a 3-D path of 10 points").check()
    guest.press("Locate")
    expect(page.locator("#found circle")).to_have_count(10)


def test_two_visitors_have_a_chat_each_and_leave_nothing(visitor, server, plain, clip, other_clip, tmp_path):
    guests, paths = (
        [visitor(), visitor()],
        [shutil.copy(clip, tmp_path / "mine.mp4"), shutil.copy(other_clip, tmp_path / "yours.bin")],
    )
    (hold := server.folder / "decode").touch()
    for guest, path, state in zip(guests, paths, ["Answering", "Waiting for its turn"], strict=True):
        guest.upload(path, player=False)
        guest.ask("Why?")
        expect(guest.status).to_contain_text(state)
    hold.unlink()
    assert [shown(guest.answer(0)) for guest in guests] == [
        shown(plain.generate(path, "Why?", **LENGTH)) for path in paths
    ]

    guests[0].page.close()
    deadline = time.monotonic() + 60
    while list(server.folder.rglob("mine.mp4")) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert (list(server.folder.rglob("mine.mp4")), len(list(server.folder.rglob("yours.bin")))) == ([], 1)


def test_two_clients_of_the_api_at_once(server, plain, clip, other_clip, tmp_path):
    def ask(path):
        return Client(server.address, verbose=False, analytics_enabled=False).predict(
            handle_file(path), "Why?", api_name="/ask"
        )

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


def test_only_so_many_videos_stay_encoded_and_no_conversation_is_lost(plain, clip, other_clip, tmp_path):
    settings, chat = Settings(8, "", "", "none", 0.1, 24, 0.0, ""), plain.chat(clip)
    with Studio(plain, settings, 8, 1, tmp_path) as studio:
        first, second = studio.visits["a"], studio.visits["b"]
        for visit, path, question in [(first, clip, "Why?"), (second, other_clip, "Why?"), (first, clip, "And?")]:
            studio.answer(Job(visit.stop), visit, str(path), question, settings)
            assert [bool(each.chat) for each in (first, second)] == [each is visit for each in (first, second)]
        assert [answer.token_ids for _, answer in first.turns] == [
            each.token_ids for each in chat.ask(["Why?", "And?"], **LENGTH)
        ]
        first.uploads.add(str(clip))
    assert clip.exists(), "only what was uploaded may be deleted"


def test_examples_outlive_visitors_and_any_failure_is_shown(plain, tmp_path):
    (example := tmp_path / "ball.mp4").touch()
    with Studio(plain, Settings(8, "", "", "none", 0.1, 24, 0.0, ""), 8, 1, tmp_path) as studio:
        studio.visits.spare_examples()
        (upload := tmp_path / "mine.mp4").touch()
        studio.visits["a"].uploads |= {str(example), str(upload)}
        list(studio.run(job := Job(studio.visits["a"].stop), lambda: 1 / 0))
    assert (list(tmp_path.iterdir()), job.problem) == ([example], "Something went wrong: division by zero")


def test_the_models_own_markup_stays_text(smol):
    tokenizer = tiny.load_stock(smol).tokenizer
    ids = tokenizer.encode(MARKUP)
    answer = SimpleNamespace(token_ids=ids, drafted=[index % 7 > 2 for index in range(len(ids))])
    assert not set(re.sub(r'<span class="\w+">|</span>', "", views._coloured(answer, tokenizer))) & set('<>"${}')


def test_what_keeps_it_from_starting_is_said_in_a_line(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", "--port", str(taken.getsockname()[1])]) == 2
    monkeypatch.setattr("parallelvlm.demos.app.find_spec", lambda _: None)
    assert main(["demo"]) == 2
    busy, missing = capsys.readouterr().err.splitlines()
    assert ("another --port" in busy, "pip install 'gradio" in missing) == (True, True)
    script = Path(__file__).parents[1] / "demos" / "app.py"
    assert "--share" in subprocess.check_output([sys.executable, script, "--help"], text=True)
