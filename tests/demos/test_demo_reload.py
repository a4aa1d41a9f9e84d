"""A reload or a broken connection loses nothing of a visit to the demo."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from parallelvlm import VideoSpecDecoder
from parallelvlm.demos import scripts, visits

from support.browsing import SOME_TEXT, chromium, one_test_of, running_demo, shown, until

pytestmark = pytest.mark.slow

LENGTH = {"max_new_tokens": 24}


@pytest.fixture(scope="module")
def running(smol):
    with chromium() as browser, running_demo(browser, smol, "--trained-to-locate", "--drafter=none") as demo:
        yield demo


@pytest.fixture
def demo(running, capfd):
    yield from one_test_of(running, capfd)


@pytest.fixture(scope="module")
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none")


def go_offline(demo, guest):
    """Returns once Gradio has noticed. It reloads the page when the network is back."""
    guest.page.context.set_offline(True)
    demo.break_connections()
    expect(guest.page.locator(".toast-body")).to_contain_text("Connection")


def come_back(guest):
    with guest.page.expect_navigation():
        guest.page.context.set_offline(False)


def test_a_reload_keeps_every_control_and_every_result(demo, plain, clip):
    guest, frames = demo.visitor(), {"num_frames": 3, "start": 1, "end": 3}
    page, chat = guest.page, plain.chat(clip, **frames)
    options = {"max_new_tokens": 9, "do_sample": True, "temperature": 0.5, "seed": 7}
    typed = {"Frames": "3", "From": "1", "To": "3", "Length": "9", "Temperature": "0.5", "Seed": "7"}
    typed |= {"Keep ratio": "0.3", "What to locate": "the ball"}
    guest.upload(clip)
    for section in ("Settings", "Boxes and paths"):
        guest.expand(section)
    guest.fill(typed)
    guest.choose_drafter("lookup")
    (shape := page.get_by_label("a 3-D path of 10 points")).check()
    guest.press("Locate")
    expect(page.locator("#found circle")).to_have_count(10)
    guest.ask("Why?")
    assert shown(guest.answer(0)) == shown(chat.ask("Why?", **options))
    guest.question.fill("Why?")  # the same again, which must not be taken for the one that was sent

    guest.reload()
    guest.reload()  # with the sections closed this time
    expect(guest.answers).to_have_count(1)
    demo.hold = "Encoding"  # it would wait here if it read other frames
    guest.press("Ask")
    assert shown(guest.answer(1)) == shown(chat.ask("Why?", **options))
    for section in ("Settings", "Boxes and paths"):
        guest.expand(section)
    for label, value in (typed | {"Drafter": "lookup"}).items():
        expect(guest.field(label)).to_have_value(value)
    expect(shape).to_be_checked()
    expect(page.locator("#found circle")).to_have_count(10)

    if "fast" in demo.service.decoders.precisions:
        page.get_by_label("Fast").check()
        guest.reload()
        expect(page.get_by_label("Fast")).to_be_checked()
        expect(page.locator("#promise")).to_contain_text("can differ")


def test_work_goes_on_through_a_reload_or_a_broken_connection(demo, plain, clip, tmp_path):
    guest, chat = demo.visitor(), plain.chat(clip)
    page, questions = guest.page, guest.page.locator("#chat .question")
    demo.hold = "Reading the video"
    guest.send(shutil.copy(clip, tmp_path / "kept.mp4"))
    expect(guest.status).to_contain_text("Reading the video")
    guest.reload()
    expect(guest.status).to_contain_text("Reading the video")
    expect(page.locator("#file")).to_contain_text("kept")

    demo.hold = "Answering"
    guest.ask("Why?")
    expect(guest.answers).to_have_text(SOME_TEXT)
    go_offline(demo, guest)
    guest.question.fill("Typed offline")
    come_back(guest)
    expect(guest.answers).to_have_text(SOME_TEXT)
    expect(guest.button("Stop")).to_be_enabled()
    expect(guest.question).to_have_value("Typed offline")

    go_offline(demo, guest)
    demo.hold = None  # the answer ends while no page is there to show it
    until(demo.jobs[-1].ended.is_set)
    come_back(guest)
    assert shown(guest.answer(0)) == shown(chat.ask("Why?", **LENGTH))

    demo.hold = "Racing stock"
    guest.press("Race")
    expect(guest.status).to_contain_text("Racing stock")
    guest.reload()
    demo.hold = None
    expect(page.locator("#race")).to_contain_text(re.compile("Race: Typed offline.*The tokens are equal"))
    guest.press("Ask")
    assert shown(guest.answer(1)) == shown(chat.ask("Typed offline", **LENGTH))
    expect(questions).to_have_text(["Why?", "Typed offline"])


def test_a_job_that_no_page_shows_is_stopped_and_its_question_is_given_back(demo, clip, monkeypatch):
    guest = demo.visitor()
    guest.upload(clip)
    demo.hold = "Encoding"
    guest.ask("Why?")
    expect(guest.question).to_have_value("")
    go_offline(demo, guest)
    with monkeypatch.context() as patch:
        patch.setattr(visits, "UNSEEN_SECONDS", -1)
        demo.service.visits.sweep()
    until(demo.jobs[-1].ended.is_set)
    come_back(guest)
    expect(guest.status).to_contain_text("out of reach for too long")
    expect(guest.question).to_have_value("Why?")


def test_an_idle_tab_outlasts_its_connection(demo, plain, clip, monkeypatch):
    guest = demo.visitor(lambda page: page.clock.install())
    guest.upload(clip)
    visit = demo.visit(guest)
    until(lambda: demo.break_connections(f"/heartbeat/{guest.session()}"))
    until(lambda: not visit.connected)
    later = visit.last_seen + 2000
    monkeypatch.setattr(visits, "monotonic", lambda: later)
    guest.page.clock.fast_forward(scripts.KEEP_ALIVE_SECONDS * 1000)
    until(lambda: visit.last_seen == later)
    monkeypatch.setattr(visits, "GRACE_SECONDS", 1000)
    demo.service.visits.sweep()
    guest.ask("Why?")
    assert shown(guest.answer(0)) == shown(plain.generate(clip, "Why?", **LENGTH))
