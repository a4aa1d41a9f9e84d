"""The demo as its visitors meet it: a real server in this process, and headless Chromium.

No test races the clock. Each waits for a condition, and nothing in the demo expires unless a test makes it.
"""

import math
import os
import re
import shutil
import socket
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from parallelvlm.cli import parser
from parallelvlm.demos import events, visits
from parallelvlm.demos.app import open_service, serving
from parallelvlm.demos.job import Job
from parallelvlm.demos.service import Service

PATIENCE_SECONDS = 180  # only ends a test that would otherwise hang
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
SOME_TEXT = re.compile(r"\S")
NO_OTHER_SITES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


def until(condition):
    """For the server's state, as `expect` is for the page's."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def free_port():
    """Gradio tries ports from 7860 up, for which the workers of a parallel run would compete."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def shown(answer):
    """A browser drops or rewrites these characters, which a random model does write."""
    return re.sub(r"[\s\0\ufffd]", "", str(answer))


class Visitor:
    def __init__(self, browser, address, **options):
        page = self.page = browser.new_page(**options)
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.address, self.strays = address, []  # requests to other sites, and errors in scripts
        page.on("request", self._note)
        page.on("pageerror", self.strays.append)
        self.status, self.answers = page.locator("#status .status"), page.locator("#chat .answer")
        self.question = page.locator("#question input, #question textarea")

    def _note(self, request):
        if request.url.startswith("http") and not request.url.startswith(self.address):
            self.strays.append(request.url)

    def open(self):
        self.page.goto(self.address)
        self.page.wait_for_function("window.remembered?.sessions")

    def reload(self):
        before = self.session()
        self.page.reload()
        self.page.wait_for_function("before => (window.remembered?.sessions[0] ?? before) !== before", arg=before)

    def session(self):
        return self.page.evaluate("remembered.sessions[0]")

    def field(self, label):
        return self.page.get_by_label(re.compile(rf"^\s*{label}\b"))

    def fill(self, values):
        for label, value in values.items():
            self.field(label).fill(value)

    def choose_drafter(self, name):
        self.field("Drafter").click()
        self.page.get_by_role("option", name=name).click()
        expect(self.field("Drafter")).to_have_value(name)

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
        self.jobs = []  # all that have been started

    def visitor(self, prepare=lambda page: None, **options):
        self._visitors.append(guest := Visitor(self._browser, self.address, **options))
        prepare(guest.page)
        guest.open()
        return guest

    def visit(self, guest):
        """What the server holds for it. Looking does not count as a sign of life."""
        return self.service.visits._visits[guest.session()]

    def break_connections(self, path="/"):
        """Breaks each whose last request had this in its path, as a network would. Returns whether there was one."""
        connections = list(self.blocks.server.server_state.connections)
        broken = [connection for connection in connections if path in (connection.scope or {}).get("path", "/")]
        for connection in broken:
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        return bool(broken)

    def send_visitors_away(self):
        """Waits until their jobs have ended, so that no thread is left for the next test to find."""
        visitors, self._visitors = self._visitors, []
        for guest in visitors:
            guest.page.context.close()
        until(self._stop_all)
        self.hold, self.jobs = None, []
        assert [stray for guest in visitors for stray in guest.strays] == []

    def _stop_all(self):
        for job in self.jobs:
            job.cancel()
        return all(job.ended.is_set() for job in self.jobs) and not any(self.blocks._queue.active_jobs)


def service_for(model, uploads, *flags):
    """What the command would put behind the page. It keeps one video encoded."""
    arguments = ["demo", f"--model={model}", "--max-new-tokens=24", "--cached-videos=1", *flags]
    return open_service(parser().parse_args(arguments), uploads)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        yield playwright.chromium.launch(executable_path=path, args=[*FAKE_CAMERA, NO_OTHER_SITES], timeout=0)


@contextmanager
def running_demo(browser, model, *flags, prepares=False):
    """Unless it `prepares`, all work is a job's, which `hold` can stop."""
    flags = flags if prepares else (*flags, "--no-prepare")
    report, on_progress, start = Job.report, Job.on_progress, Service.start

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
        if shown(job.text):  # so that there is some text to see
            wait(job)

    def counted_start(service, job, *others):
        demo.jobs.append(job)
        start(service, job, *others)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(Job, report=held_report, on_progress=held_progress))
        stack.enter_context(mock.patch.object(Service, "start", counted_start))
        stack.enter_context(mock.patch.object(events, "TOAST_SECONDS", None))
        stack.enter_context(mock.patch.multiple(visits, GRACE_SECONDS=math.inf, UNSEEN_SECONDS=math.inf))
        stack.enter_context(mock.patch("gradio.http_server.INITIAL_PORT_VALUE", free_port()))
        arguments = parser().parse_args(["demo", f"--model={model}", "--max-new-tokens=24", *flags])
        demo = Demo(*stack.enter_context(serving(arguments)), browser)
        stack.callback(demo.send_visitors_away)
        yield demo


def one_test_of(demo, capfd):
    """The body of a fixture. A test's visitors must leave no error in the log."""
    yield demo
    demo.send_visitors_away()
    log = capfd.readouterr().err
    assert "Traceback" not in log, log


MARKUP = '<img src="http://127.0.0.1:1/x.png"> ![](http://127.0.0.1:1/y.png) ${7*7} {{value}}'
