"""The demo as its visitors meet it: a real server in this process, and headless Chromium."""

import os
import re
import shutil
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from parallelvlm.cli import parser
from parallelvlm.demos.app import open_service, serving
from parallelvlm.demos.job import Job

FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


def until(condition):
    """For the server's state, as `expect` is for the page's."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def shown(answer):
    """A browser drops or rewrites these characters, which a random model does write."""
    return re.sub(r"[\s\0\ufffd]", "", str(answer))


class Visitor:
    def __init__(self, browser, address, **options):
        page = self.page = browser.new_page(**options)
        self.strays = []  # requests to other sites, and errors in scripts
        page.route(lambda url: url.startswith("http") and not url.startswith(address), self._block)
        page.on("pageerror", self.strays.append)
        self.status, self.answers = page.locator("#status .status"), page.locator("#chat .answer")
        self.question = page.locator("#question input, #question textarea")

    def _block(self, route):
        self.strays.append(route.request.url)
        route.abort()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def expand(self, section):
        """By keyboard: a video that is still loading moves the sections below it, and a click would miss."""
        self.page.get_by_role("button", name=section).press("Enter")

    def send(self, path):
        self.page.locator("#file input[type=file]").set_input_files(path)

    def upload(self, path):
        self.send(path)
        expect(self.status).to_contain_text(f"Ready: {Path(path).name}")

    def remove(self):
        self.page.locator("#file").get_by_label("Clear").click()
        expect(self.page.locator("#chat")).to_contain_text("Add a video")

    def ask(self, question):
        self.question.fill(question)
        self.press("Ask")

    def answer(self, number):
        expect(self.page.locator("#chat .figures").nth(number)).to_contain_text("first token")
        return self.answers.nth(number).text_content()


class Demo:
    """Work waits at the stage that `hold` names, by the start of its status, so that no test has to race it."""

    def __init__(self, service, blocks, browser):
        self.service, self.blocks, self.address = service, blocks, blocks.local_url
        self.uploads = Path(os.environ["GRADIO_TEMP_DIR"])
        self.hold, self._browser, self._visitors = None, browser, []

    def visitor(self, prepare=lambda page: None, **options):
        self._visitors.append(guest := Visitor(self._browser, self.address, **options))
        prepare(guest.page)
        guest.page.goto(self.address)
        guest.page.wait_for_function("sessionStorage.length")
        return guest

    def visit(self, guest):
        """What the server holds for it. Looking does not count as a sign of life."""
        return self.service.visits._visits[guest.page.evaluate("sessionStorage.getItem('parallelvlm-session')")]

    def break_connections(self):
        """Every one that the server has, as a network would."""
        server = self.blocks.server
        for connection in list(server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)

    def send_visitors_away(self):
        self.hold, visitors, self._visitors = None, self._visitors, []
        for guest in visitors:
            guest.page.close()
        assert [stray for guest in visitors for stray in guest.strays] == []


def service_for(model, uploads, *flags):
    """What the command would put behind the page. It keeps one video encoded."""
    arguments = ["demo", f"--model={model}", "--max-new-tokens=24", "--cached-videos=1", *flags]
    return open_service(parser().parse_args(arguments), uploads)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=12_000)
        yield playwright.chromium.launch(executable_path=path, args=FAKE_CAMERA)


@contextmanager
def running_demo(browser, model, *flags):
    report, on_progress = Job.report, Job.on_progress

    def wait(job):
        while demo.hold and job.stage.startswith(demo.hold) and not job.stop.is_set():
            time.sleep(0.02)

    def held_report(job, stage, share=None):
        report(job, stage, share)
        if stage != "Answering":
            wait(job)
        report(job, stage, share)

    def held_progress(job, progress):
        on_progress(job, progress)
        if progress.done >= 3:  # so that there is some text to see
            wait(job)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(Job, report=held_report, on_progress=held_progress))
        arguments = parser().parse_args(["demo", f"--model={model}", "--max-new-tokens=24", *flags])
        demo = Demo(*stack.enter_context(serving(arguments)), browser)
        stack.callback(demo.send_visitors_away)
        yield demo
