"""The page's layout, and the server."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from parallelvlm.demos import live_tab, scripts, views
from parallelvlm.demos.events import Events, Parts, session_of
from parallelvlm.demos.service import HEAD, MODEL, Service
from parallelvlm.demos.settings import AUTO, EVEN, MAX_TEMPERATURE, OF_CHAT, OFF, Settings
from parallelvlm.options import QUESTION
from parallelvlm.video.render import Mover, sample_clip, shapes_clip

WAITING = 16  # jobs that may be queued for the model, and as many again behind them
SWEEP_SECONDS, UPLOAD_SECONDS = 600, 4 * 3600  # for uploads whose visitor never said goodbye
FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "sans-serif"]  # Gradio's own come from another site
PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
QUICK: dict[str, Any] = PRIVATE | {"concurrency_limit": None}
SLOW: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": WAITING}


def _examples(folder: Path) -> list[list[str]]:
    crossing = [Mover("blue", "square", (0.1, 0.3), (0.9, 0.3)), Mover("yellow", "circle", (0.9, 0.7), (0.1, 0.7))]
    clips = {"ball.mp4": sample_clip("libx264"), "shapes.mp4": shapes_clip(crossing, "libx264")}
    for name, clip in clips.items():
        (folder / name).write_bytes(clip.getvalue())
    return [[str(folder / "ball.mp4"), QUESTION], [str(folder / "shapes.mp4"), "What shapes and colours do you see?"]]


def _settings(service: Service) -> dict[str, Any]:
    """By their names in `Settings`.

    No control has bounds or a precision of its own, since Gradio would change a number to fit them without a word.
    """
    first = service.defaults
    with gr.Accordion("Settings", open=False):
        about = f"1 to {service.max_frames:,}, or empty for as many as the model's own rule takes"
        count = str(first.num_frames or "")
        frames = gr.Textbox(count, label="Frames", placeholder=AUTO, info=about, elem_id="count")
        with gr.Row():
            start = gr.Textbox(label="From", placeholder="0:00", min_width=80, elem_id="start")
            end = gr.Textbox(label="To", placeholder="the end", min_width=80, elem_id="end")
        select = gr.Radio(
            [("Where it changes", AUTO), ("Evenly spaced", EVEN)],
            value=first.select,
            label="In a long video",
            info="A number in Frames always takes them evenly",
            elem_id="select",
        )
        speech = gr.Radio(
            [("On", AUTO), ("Off", OFF)],
            value=first.speech,
            label="Speech",
            info="Whether the model is told what is said",
            visible=service.listener.is_offered,
            elem_id="speech",
        )
        about = "Changes the speed, never the answer"
        drafter = gr.Dropdown(
            service.info.drafters, value=first.drafter, label="Drafter", info=about, elem_id="drafter"
        )
        about = "The share of patches that the drafter sees, 0 to 1"
        keep = gr.Number(first.keep_ratio, step=0.05, label="Keep ratio", info=about, elem_id="keep")
        about = f"In tokens, 1 to {service.max_new_tokens:,}"
        length = gr.Number(first.max_new_tokens, label="Length", info=about, elem_id="length")
        about = f"0 to {MAX_TEMPERATURE}, where 0 takes the best token"
        temperature = gr.Number(first.temperature, step=0.05, label="Temperature", info=about, elem_id="temperature")
        seed = gr.Textbox(label="Seed", placeholder="random", elem_id="seed")
    seen = {"num_frames": frames, "start": start, "end": end, "select": select, "speech": speech}
    drafting = {"drafter": drafter, "keep_ratio": keep}
    return seen | drafting | {"max_new_tokens": length, "temperature": temperature, "seed": seed}


def _subtitles(service: Service) -> gr.File:
    with gr.Accordion("Add subtitles", open=False, visible=service.listener.is_offered):
        return gr.File(label="SRT, WebVTT or ASS", elem_id="subtitles")


def _recorder(file: gr.File) -> None:
    """A recording takes the file's place. The file goes when it begins, so no question is answered about that."""
    with gr.Accordion("Record with your camera", open=False):
        # With no `format` and with its sound left in, Gradio hands over the recording as it came.
        webcam = gr.WebcamOptions(mirror=False)
        camera = gr.Video(
            sources=["webcam"], show_label=False, include_audio=True, webcam_options=webcam, elem_id="camera"
        )
    camera.start_recording(lambda: None, None, file, **QUICK)
    camera.change(lambda path: (path, None) if path else gr.skip(), camera, [file, camera], **QUICK)


def _question(service: Service, question: gr.Textbox) -> gr.Radio:
    """Draws the question's box, and gives the Exact/Fast switch beside it."""
    precisions, first = service.decoders.precisions, service.defaults.precision
    with gr.Row(elem_id="asking"):
        question.render()
        switch = gr.Radio(
            [(precision.title(), precision) for precision in precisions],
            value=first,
            label="Precision",
            container=False,
            visible=len(precisions) > 1,
            scale=0,
            min_width=176,
            elem_id="precision",
        )
    explain = partial(views.precision_note, is_rounded=bool(service.decoders.checkpoint.weights.weights))
    note = gr.HTML(explain(first), elem_id="promise")
    switch.change(explain, switch, note, trigger_mode="always_last", **QUICK)
    return switch


def _searching() -> tuple[gr.Textbox, gr.Button, gr.HTML]:
    with gr.Row(elem_id="searching"):
        about = "Find what is shown or said"
        query = gr.Textbox(
            label=about, show_label=False, placeholder=about, container=False, min_width=180, elem_id="sought"
        )
        button = gr.Button("Search", interactive=False, size="md", scale=0, min_width=96)
    return query, button, gr.HTML(js_on_load=scripts.PLAY_MOMENTS, elem_id="hits")


def _locating(service: Service) -> tuple[list[Any], gr.Button, gr.HTML]:
    """The query, the shape and what writes it; their button; and the result. Hidden if nothing here can locate."""
    shapes, writers = list(service.shapes), service.writers
    no_paths = (
        "The model was trained to draw boxes, but not paths" if MODEL in writers and not service.fine_tuned else None
    )
    about_head = (
        "The shape head is not verified, and knows only the kinds of scene that it was trained on. "
        f"It always reads {service.info.head_frames} frames"
    )
    with gr.Accordion("Boxes and paths", open=False, visible=bool(writers)):
        query = gr.Textbox(label="What to locate", placeholder="the red ball", elem_id="query")
        shape = gr.Radio(shapes, value=next(iter(shapes), None), label="As", info=no_paths, elem_id="shape")
        writer = gr.Radio(
            writers,
            value=next(iter(writers), None),
            label="Written by",
            info=about_head,
            visible=HEAD in writers,
            elem_id="writer",
        )
        return [query, shape, writer], gr.Button("Locate", interactive=False, size="md"), gr.HTML(elem_id="found")


def _keep_visit(page: gr.Blocks, events: Events, parts: Parts, controls: list[Any]) -> None:
    """A reload loses nothing: the tab remembers the values of its controls, and the server remembers the rest."""
    for control in controls:
        control.change(None, control, js=scripts.remember(control.elem_id), **PRIVATE)
    choices = {
        control.elem_id: [value for _, value in control.choices] if hasattr(control, "choices") else None
        for control in controls
    }
    session = gr.Textbox(visible=False)
    recalled = page.load(None, None, controls, js=scripts.recall(choices), **PRIVATE)
    named = recalled.then(session_of, None, session, **QUICK)
    named.then(events.resume, session, list(parts), js=scripts.SWAP_SESSIONS, **QUICK)

    # Gradio never reopens the connection that tells it that a tab is open, so the tab says so itself.
    clock = gr.HTML(js_on_load=scripts.KEEP_ALIVE, elem_classes="unseen")
    clock.tick(events.keep_alive, queue=False, **PRIVATE)
    page.unload(events.disconnect)


def _prepare_ahead(events: Events, triggers: list[Any], settings: list[Any], note: gr.HTML) -> None:
    for trigger in triggers:
        asked = trigger(events.prepare, settings, trigger_mode="always_last", **QUICK)
        asked.then(events.follow_preparation, None, note, trigger_mode="multiple", **QUICK)


def _video_tab(page: gr.Blocks, service: Service, examples: Path) -> None:
    question = gr.Textbox(
        QUESTION,
        label="Question",
        show_label=False,
        placeholder="Ask about the video",
        container=False,
        min_width=240,
        elem_id="question",
        render=False,
    )
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            file = gr.File(label="Video or picture", elem_id="file")
            player = gr.HTML(js_on_load=scripts.WATCH_PLAYER, elem_id="player")
            timeline = gr.HTML(js_on_load=scripts.PLAY_MOMENTS, elem_id="timeline")
            frames = gr.HTML(js_on_load=scripts.PLAY_MOMENTS, elem_id="frames")
            labels = ["A bouncing ball", "Two shapes"]
            gr.Examples(_examples(examples), [file, question], example_labels=labels, api_visibility="private")
            _recorder(file)
            subtitles = _subtitles(service)
            controls = _settings(service)
        with gr.Column(scale=3, min_width=300):
            chat = gr.HTML(
                views.WELCOME,
                html_template=views.CHAT,
                js_on_load=scripts.FOLLOW_CHAT,
                elem_id="chat",
                container=True,
            )
            gr.HTML(views.LEGEND)
            controls["precision"] = _question(service, question)
            with gr.Column(elem_id="actions"):
                with gr.Row():
                    ask = gr.Button("Ask", variant="primary", interactive=False, size="md", min_width=56)
                    stop = gr.Button("Stop", interactive=False, size="md", min_width=56)
                    race = gr.Button("Race", interactive=False, size="md", min_width=56)
                    clear = gr.Button("New chat", size="md", min_width=96)
                status = gr.HTML(views.status(), elem_id="status")
            ahead = gr.HTML(elem_id="ahead")
            result = gr.HTML(elem_id="race")
            query, search, hits = _searching()
            sought, locate, found = _locating(service)
    edit = gr.JSON(visible="hidden")

    drawn = (player, timeline, frames, chat, status, result, found, hits)
    parts = Parts(file, subtitles, *drawn, edit, ask, race, locate, search, stop)
    settings = [(controls | {"subtitles": subtitles})[name] for name in Settings._fields]
    events, asked, outputs = Events(service, parts), [file, question, *settings], list(parts)
    job: dict[str, Any] = PRIVATE | SLOW | {"trigger_mode": "multiple"}
    gr.on([ask.click, question.submit], events.converse, asked, outputs, **job)
    race.click(events.race, asked, outputs, **job)
    gr.on([locate.click, sought[0].submit], events.locate, [file, *sought, *settings], outputs, **job)
    gr.on([search.click, query.submit], events.search, [file, query, *settings], outputs, **job)
    stop.click(events.stop, queue=False, **PRIVATE)
    cleared = clear.click(events.clear, None, outputs, **QUICK)
    chosen = file.change(events.choose, file, outputs, trigger_mode="multiple", **QUICK)
    changes = [subtitles.change, *(controls[name].change for name in OF_CHAT if name in controls)]
    _prepare_ahead(events, [chosen.then, cleared.then, *changes], settings, ahead)
    file.change(None, file, [controls["start"], controls["end"], subtitles], js=scripts.FORGET_VIDEO, **PRIVATE)
    subtitles.change(events.choose_subtitles, subtitles, trigger_mode="always_last", **QUICK)
    edit.change(None, [question, edit], question, js=scripts.EDIT_QUESTION, trigger_mode="multiple", **PRIVATE)
    _keep_visit(page, events, parts, [question, *controls.values(), query, *sought])

    hidden = [gr.File(label="video", visible=False), gr.Textbox(label="question", visible=False)]
    gr.Button(visible=False).click(
        events.ask_once, hidden, gr.Textbox(label="answer", visible=False), api_name="ask", **SLOW
    )


def build(service: Service, examples: Path) -> gr.Blocks:
    with gr.Blocks(title="parallelvlm", analytics_enabled=False, delete_cache=(SWEEP_SECONDS, UPLOAD_SECONDS)) as page:
        about = f"Ask {views.escape(service.info.name)} about a video."
        gr.HTML(f"<h1>parallelvlm</h1><p>{about}</p>", elem_id="title")
        with gr.Tabs():
            with gr.Tab("Video"):
                _video_tab(page, service, examples)
            with gr.Tab("Live"):
                live_tab.build(service, QUICK, PRIVATE | SLOW)
    blocks: gr.Blocks = page.queue(api_open=False, max_size=2 * WAITING)
    return blocks


def _theme() -> gr.Theme:
    """Gradio's own greys and its white on green have less contrast than the 4.5 to 1 of WCAG AA."""
    theme = gr.themes.Default(primary_hue="emerald", font=FONTS, font_mono=["ui-monospace", "monospace"])
    return theme.set(
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_400",
        input_placeholder_color="*neutral_500",
        input_placeholder_color_dark="*neutral_400",
        error_text_color="#b91c1c",
        error_text_color_dark="#fca5a5",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_dark="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_background_fill_hover_dark="*primary_800",
    )


@contextmanager
def launched(service: Service, host: str, port: int | None, share: bool, max_upload_mb: int) -> Iterator[gr.Blocks]:
    with tempfile.TemporaryDirectory() as examples:
        page = build(service, Path(examples))
        service.visits.spare_examples()
        page.launch(
            server_name=host,
            server_port=port,
            share=share,
            max_file_size=f"{max_upload_mb}mb",
            theme=_theme(),
            css_paths=Path(__file__).with_name("style.css"),
            footer_links=["api"],
            enable_monitoring=False,
            ssr_mode=False,
            prevent_thread_lock=True,
            quiet=True,
        )
        try:
            yield page
        finally:
            page.close(verbose=False)
