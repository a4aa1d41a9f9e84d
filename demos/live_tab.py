"""The Live tab: its layout, and what it does with a frame and with a question."""

from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

import gradio as gr

from parallelvlm import ParallelVLMError
from parallelvlm.console.terminal import seen
from parallelvlm.demos import live_views, scripts, views
from parallelvlm.demos.events import session_of
from parallelvlm.demos.job import Job
from parallelvlm.demos.live_streams import VisitorStream, decoded_frame, standing_questions
from parallelvlm.demos.pictures import clock
from parallelvlm.demos.service import REFRESH_SECONDS, Service
from parallelvlm.errors import OptionError
from parallelvlm.live.window import Window
from parallelvlm.options import check_choice, check_text

STANDING = "Is there a person?\nIs there a blue square?"


class LiveEvents:
    def __init__(self, service: Service) -> None:
        self._service, self._streams = service, service.streams

    def frame(self, request: gr.Request, event: gr.EventData, questions: str, precision: str) -> str:
        try:
            picture = decoded_frame(getattr(event, "jpeg", None))
            stream = self._stream(session_of(request), str(getattr(event, "stream", "")), questions, precision)
            if self._service.is_racing:
                return views.status("Paused, while someone's race is being timed.")
            if stream.problem:
                raise ParallelVLMError(stream.problem)
            stream.live.push(picture)
        except ParallelVLMError as error:
            return views.status(str(error), problem=True)
        return live_views.board(stream)

    def _stream(self, session: str, name: str, text: str, precision: str) -> VisitorStream:
        """Another source, other questions or another precision begin a new one."""
        service, questions = self._service, standing_questions(text)
        stream, made_with = self._streams.get(session), (name[:64], questions, precision)
        if not stream or stream.made_with != made_with:
            check_choice("the precision", precision, service.decoders.precisions)
            self._streams.check_room(session)
            decoder = service.decoders.get(service.defaults._replace(precision=precision), lambda _: None)
            self._streams.put(session, stream := VisitorStream(decoder.watch(None), questions, made_with))
        stream.last_seen = monotonic()
        return stream

    def end(self, request: gr.Request) -> None:
        self._streams.end(session_of(request))

    def ask(self, request: gr.Request, question: str) -> Iterator[str]:
        """About the newest window that is ready, so that it waits for no frame."""
        stream = self._streams.get(session_of(request))
        try:
            if not (window := stream and stream.window):
                raise OptionError("Start your camera or the example, and wait for its first frame.")
            if not (question or "").strip():
                raise OptionError("Type a question first.")
            check_text("the question", question)
        except OptionError as error:
            yield views.status(str(error), problem=True)
            return
        job, turns = Job(), list[views.Turn]()
        self._service.start(job, partial(self._answer, job, window, question, turns))
        try:
            while not job.ended.wait(REFRESH_SECONDS):
                yield views.turn(question, views.reasoning(job.reasoning) + views.escape(job.text.lstrip()))
        finally:
            job.cancel()
        yield views.conversation(turns, self._service.tokenizer) or views.status(job.problem, problem=True)

    def _answer(self, job: Job, window: Window, question: str, turns: list[views.Turn]) -> None:
        stream = window.stream(question, on_progress=job.on_progress, **self._service.defaults.generation)
        job.take(stream)
        basis = f"{seen(stream.answer, None)}, up to {clock(window.times[-1])}"
        turns.append(views.Turn(question, stream.answer, basis))


def build(service: Service, quick: dict[str, Any], slow: dict[str, Any]) -> None:
    """`quick` and `slow` are the arguments of handlers that return at once, and of those that wait for the model."""
    precisions = [(precision.title(), precision) for precision in service.decoders.precisions]
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            player = gr.HTML(live_views.player(), js_on_load=scripts.SEND_FRAMES, elem_id="live-player")
            about = "Each gets a yes or a no. Write one on each line"
            typed = gr.Textbox(STANDING, label="Standing questions", info=about, lines=2, elem_id="standing")
            apply = gr.Button("Apply", size="md")
            precision = gr.Radio(
                precisions,
                value=service.defaults.precision,
                label="Encoding",
                info="Fast drops fewer frames, and is not exact",
                visible=len(precisions) > 1,
            )
        with gr.Column(scale=3, min_width=300):
            board = gr.HTML(live_views.WAITING, elem_id="board", container=True)
            with gr.Row(elem_id="live-asking"):
                about = "Ask about the last few seconds"
                question = gr.Textbox(label=about, show_label=False, placeholder=about, container=False, min_width=180)
                ask = gr.Button("Ask now", variant="primary", size="md", scale=0, min_width=112)
            answer = gr.HTML(elem_id="live-answer")
    events, applied = LiveEvents(service), gr.Textbox(STANDING, visible="hidden")
    gr.on([apply.click, typed.blur, typed.submit], None, typed, applied, js="(text) => text", **quick)
    player.tick(events.frame, [applied, precision], board, queue=False, **quick)
    player.stop(events.end, queue=False, **quick)
    gr.on([ask.click, question.submit], events.ask, question, answer, **slow)
