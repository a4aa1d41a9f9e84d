"""Work ahead of the question, in Chromium: an upload that is encoded while it is typed, and the Live tab."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from parallelvlm import VideoError, VideoSpecDecoder
from parallelvlm.demos import live_streams
from parallelvlm.live.window import Window

from support.browsing import MARKUP, PHONE, chromium, one_test_of, running_demo, shown, until

pytestmark = pytest.mark.slow

LENGTH = {"max_new_tokens": 24}
ENCODED = "The video has been encoded"


@pytest.fixture(scope="module")
def running(smol):
    with chromium() as browser, running_demo(browser, smol, "--cached-videos=2", prepares=True) as demo:
        yield demo


@pytest.fixture
def demo(running, capfd):
    yield from one_test_of(running, capfd)
    for session in list(running.service.visits._visits):
        running.service.visits.leave(session)
        running.service.streams.end(session)
    until(lambda: not running.service._preparer._running)


@pytest.fixture(scope="module")
def plain(smol):
    return VideoSpecDecoder.from_pretrained(smol, "none")


def last_answer(demo, guest):
    return demo.visit(guest).turns[-1].answer


def test_an_upload_is_encoded_before_its_question_and_again_when_its_settings_change(demo, plain, clip):
    guest = demo.visitor()
    guest.upload(clip)
    expect(ahead := guest.page.locator("#ahead")).to_contain_text(ENCODED)
    guest.ask("Why?")
    chat = plain.chat(clip)
    assert shown(guest.answer(0)) == shown(chat.ask("Why?", **LENGTH))
    assert last_answer(demo, guest).stats.encoded_frames == 0

    demo.hold = "Encoding frames: 1"
    guest.expand("Settings")
    guest.fill({"Frames": "5"})
    expect(ahead).to_contain_text("Encoding frames: 1 of 5, while you type.")
    first = demo.visit(guest).preparation
    guest.fill({"Frames": "30000"})
    until(lambda: first.is_cancelled and not demo.visit(guest).preparation)
    expect(ahead).to_have_text("")
    demo.hold = None
    guest.fill({"Frames": "99"})
    expect(ahead).to_contain_text(ENCODED)
    guest.ask("And?")
    wanted = plain.chat(clip, num_frames=99, history=chat.history).ask("And?", **LENGTH)
    assert (shown(guest.answer(1)), last_answer(demo, guest).stats.encoded_frames) == (shown(wanted), 0)
    expect(guest.status).to_contain_text("There are only 24 frames to take.")


def test_it_gives_way_to_another_visitor_and_its_own_question_goes_on_from_it(demo, plain, clip, other_clip):
    guest, other = demo.visitor(), demo.visitor()
    guest.expand("Settings")
    guest.fill({"From": "1", "Frames": "11"})
    demo.hold = "Encoding frames: 2 of 11"
    guest.upload(clip)
    expect(guest.page.locator("#ahead")).to_contain_text(demo.hold)
    interrupted = demo.visit(guest).preparation.job
    other.upload(other_clip)
    other.ask("Why?")
    other.answer(0)
    assert interrupted.stop.is_set()

    until(lambda: demo.visit(guest).preparation.job.stage == demo.hold)
    going_on = demo.visit(guest).preparation.job
    guest.ask("Why?")
    assert shown(guest.answer(0)) == shown(plain.generate(clip, "Why?", start=1, num_frames=11, **LENGTH))
    assert (going_on.stop.is_set(), last_answer(demo, guest).stats.encoded_frames) == (False, 0)
    guest.remove()
    assert going_on.stop.is_set()


def test_an_upload_takes_the_place_of_no_chat_that_is_in_use(demo, clip):
    *askers, late = (demo.visitor() for _ in range(3))
    for guest in askers:
        guest.upload(clip)
        guest.ask("Why?")
        guest.answer(0)
    late.upload(clip)
    until(lambda: (preparation := demo.visit(late).preparation) and preparation.ended.is_set())
    assert [bool(demo.visit(guest).chat) for guest in (*askers, late)] == [True, True, False]


def watching(demo, source, **options):
    guest = demo.visitor(**options)
    guest.page.get_by_role("tab", name="Live").click()
    guest.press(source)
    return guest


def ask_live(guest, question):
    guest.page.get_by_placeholder("Ask about the last few seconds").fill(question)
    guest.press("Ask now")
    return guest.page.locator("#live-answer")


def test_the_camera_is_watched_with_standing_questions_and_answers_as_generate_would(demo, plain, monkeypatch):
    asked, stream = [], Window.stream
    monkeypatch.setattr(
        Window, "stream", lambda self, *given, **named: asked.append(self) or stream(self, *given, **named)
    )
    guest = watching(demo, "Use my camera")
    board = guest.page.locator("#board")
    expect(board.locator(".questions span")).to_have_text(["Is there a person?", "Is there a blue square?"])
    guest.field("Standing questions").fill(f"{MARKUP}\n\nIs it green?\nIs it red?")
    guest.press("Apply")
    expect(board.locator(".questions span")).to_have_text([MARKUP, "Is it green?", "Is it red?"])
    expect(board.locator("polyline").nth(2)).to_have_attribute("points", re.compile(r"^(\S+,\S+ ){3}"))
    assert board.locator("img").count() == 0

    expect((answer := ask_live(guest, MARKUP)).locator(".figures")).to_contain_text("first token")
    assert shown(answer.locator(".answer").text_content()) == shown(plain.generate(asked[0].video, MARKUP, **LENGTH))
    assert (answer.locator("img").count(), asked[0].video.size) == (0, (480, 640))
    assert asked[0].video.frames.mean((0, 1, 2)).argmax() == 1  # Chromium's fake camera is green

    guest.field("Standing questions").fill("a\nb\nc\nd\ne")
    guest.press("Apply")
    expect(board).to_contain_text("Give up to 4 standing questions")
    guest.press("End")
    until(lambda: not demo.service.streams.get(guest.session()))
    assert guest.page.evaluate("document.querySelector('#live-player video').srcObject") is None


def test_visitors_see_only_their_own_stream_and_there_is_a_limit(demo, monkeypatch):
    camera, example = watching(demo, "Use my camera"), watching(demo, "Play an example", **PHONE)
    for guest in (camera, example):
        expect(guest.page.locator("#board polyline")).to_have_count(2)
    sizes = [demo.service.streams.get(guest.session()).window.video.size for guest in (camera, example)]
    assert sizes[0] == (480, 640) != sizes[1]
    assert example.page.evaluate("document.documentElement.scrollWidth") == 360

    third = watching(demo, "Play an example")
    expect(third.page.locator("#board")).to_contain_text("as many streams as it can (2)")
    expect(ask_live(third, "Why?")).to_contain_text("Start your camera or the example")
    camera.page.get_by_role("tab", name="Video").click()  # which turns the camera off
    expect(third.page.locator("#board polyline")).to_have_count(2)

    left = demo.service.streams.get(example.session())
    example.page.goto("about:blank")
    monkeypatch.setattr(live_streams, "IDLE_SECONDS", 3)
    until(lambda: left.live.status.state == "ended")


def test_a_frame_must_be_a_small_jpeg():
    def encoded(kind, size):
        Image.new("RGB", size).save(data := io.BytesIO(), kind)
        return base64.b64encode(data.getvalue()).decode()

    whole = encoded("JPEG", (64, 48))
    assert live_streams.decoded_frame(whole).size == (64, 48)
    for text in (None, "é", whole[:400], encoded("PNG", (64, 48)), encoded("JPEG", (2000, 8))):
        with pytest.raises(VideoError, match="must be a JPEG"):
            live_streams.decoded_frame(text)
