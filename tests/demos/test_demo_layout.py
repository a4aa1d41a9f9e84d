"""The demo can be read and used on a phone and on a desktop, in light and dark."""

import pytest
from playwright.sync_api import expect

from support.browsing import PHONE, chromium, one_test_of, running_demo

pytestmark = pytest.mark.slow

# Each visible text and placeholder whose contrast is under WCAG AA's 4.5 to 1. Disabled controls are exempt.
FAINT_TEXTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true });
    const luminance = (layers) => {
        for (const [colour, opacity] of [['white', 1], ...layers]) {
            Object.assign(canvas, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
        }
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((byte) => byte / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
    };
    for (const animation of document.getAnimations()) if (animation instanceof CSSTransition) animation.finish();
    return [...document.body.querySelectorAll('*')].flatMap((element) => {
        const isEmptyBox = element.placeholder && !element.value;
        const own = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
        const text = isEmptyBox ? element.placeholder : own.map((node) => node.data).join('').trim();
        if (!text || !element.checkVisibility({ opacityProperty: true }) || element.closest(':disabled')) return [];
        const styles = [];
        for (let each = element; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
        const behind = styles.map((style) => [style.backgroundColor, 1]);
        const opacity = styles.reduce((product, style) => product * style.opacity, 1);
        const ink = [getComputedStyle(element, isEmptyBox ? '::placeholder' : null).color, opacity];
        const [dark, light] = [luminance(behind), luminance([...behind, ink])].sort((a, b) => a - b);
        const ratio = (light + 0.05) / (dark + 0.05);
        return ratio < 4.5 ? [`${text}: ${ratio.toFixed(2)}`] : [];
    });
}"""
SMALL_TARGETS = """(side) => [...document.querySelectorAll('main :is(button, a, label:has([type=radio]))')]
    .filter((target) => target.checkVisibility() && Math.min(target.offsetWidth, target.offsetHeight) < side)
    .map((target) => `${target.ariaLabel ?? target.innerText}: ${target.offsetWidth} x ${target.offsetHeight}`)
"""
HIDDEN_BELOW = "(box) => box.scrollHeight - box.clientHeight - box.scrollTop"


@pytest.fixture(scope="module")
def running(smol):
    with chromium() as browser, running_demo(browser, smol, "--trained-to-locate", "--drafter=self") as demo:
        yield demo


@pytest.fixture
def demo(running, capfd):
    yield from one_test_of(running, capfd)


def test_on_a_phone_stop_stays_under_the_thumb_and_the_answer_in_view(demo, clip):
    guest = demo.visitor(**PHONE | {"viewport": {"width": 390, "height": 900}})
    page, stop = guest.page, guest.button("Stop")
    guest.upload(clip)
    cross = page.locator("#file").get_by_label("Clear").bounding_box()
    assert min(cross["width"], cross["height"]) >= 44
    assert page.evaluate(SMALL_TARGETS, 44) == []

    demo.hold = "Answering"
    page.locator("#promise").evaluate("note => scrollBy(0, note.getBoundingClientRect().bottom + 70 - innerHeight)")
    guest.ask("Why?")
    expect(guest.status).to_contain_text("Answering")
    job = demo.jobs[-1]
    job.text += "\nOne more line." * 60
    expect(guest.answers).to_contain_text("One more line.")
    expect(stop).to_be_in_viewport(ratio=0.99)
    expect(guest.status).to_be_in_viewport(ratio=0.99)
    turns = page.locator("#chat .turns")
    assert turns.evaluate(HIDDEN_BELOW) <= 1
    assert turns.bounding_box()["y"] + turns.bounding_box()["height"] <= stop.bounding_box()["y"]

    turns.evaluate("box => { box.scrollTop = 0; }")  # the visitor goes back to read
    job.text += "\nThe last line."
    expect(guest.answers).to_contain_text("The last line.")
    assert turns.evaluate("box => box.scrollTop") == 0
    stop.tap()
    expect(guest.status).to_have_text("Stopped.")


def test_every_text_has_enough_contrast_in_light_and_dark(demo, clip):
    guest = demo.visitor()
    page = guest.page

    def faint_texts():
        faint = []
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_function("dark => document.body.classList.contains('dark') === dark", arg=scheme == "dark")
            faint += [f"{scheme}: {text}" for text in page.evaluate(FAINT_TEXTS)]
        return faint

    for section in ("Settings", "Boxes and paths", "Record with your camera"):
        guest.expand(section)
    for text in ("Access Webcam", "What to locate", "Seed"):
        expect(page.get_by_text(text)).to_be_visible()
    at_first = faint_texts()
    guest.upload(clip)
    guest.ask("Why?")
    guest.answer(0)
    guest.press("Locate")
    expect(page.locator("#status .problem")).to_be_visible()
    assert at_first + faint_texts() == []
    assert page.evaluate(SMALL_TARGETS, 24) == []

    page.get_by_role("tab", name="Live").click()
    guest.press("Play an example")
    expect(page.locator("#board polyline")).to_have_count(2)
    assert faint_texts() + page.evaluate(SMALL_TARGETS, 24) == []
    guest.press("End")
