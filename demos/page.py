"""The page's layout, and the server."""

import signal
import tempfile
from pathlib import Path
from typing import Any

import gradio as gr

from parallelvlm.cli.ask import QUESTION
from parallelvlm.cli.terminal import note
from parallelvlm.demos import views
from parallelvlm.demos.events import Events, Parts
from parallelvlm.demos.studio import WRITERS, Studio
from parallelvlm.video.render import Mover, sample_clip, shapes_clip

WAITING = 16  # jobs that may be queued for the model, and as many again behind them
SWEEP_SECONDS, UPLOAD_SECONDS = 600, 4 * 3600  # for uploads whose visitor never said goodbye
FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "sans-serif"]  # Gradio's own come from another site


def _examples(folder: Path) -> list[list[str]]:
    crossing = [Mover("blue", "square", (0.1, 0.3), (0.9, 0.3)), Mover("yellow", "circle", (0.9, 0.7), (0.1, 0.7))]
    clips = {"ball.mp4": sample_clip("libx264"), "shapes.mp4": shapes_clip(crossing, "libx264")}
    for name, clip in clips.items():
        (folder / name).write_bytes(clip.getvalue())
    return [[str(folder / "ball.mp4"), QUESTION], [str(folder / "shapes.mp4"), "What shapes and colours do you see?"]]


def _settings(studio: Studio) -> list[Any]:
    """In the order of `Settings`."""
    first = studio.defaults
    with gr.Accordion("Settings", open=False):
        frames = gr.Slider(1, studio.max_frames, first.num_frames, step=1, precision=0, label="Frames")
        with gr.Row():
            start = gr.Textbox(label="From", placeholder="0:00", min_width=80)
            end = gr.Textbox(label="To", placeholder="the end", min_width=80)
        drafter = gr.Dropdown(
            studio.drafters, value=first.drafter, label="Drafter", info="Changes the speed, never the answer"
        )
        keep = gr.Slider(0, 1, first.keep_ratio, step=0.05, label="Keep ratio", info="Share of patches that it sees")
        length = gr.Slider(
            1, studio.max_new_tokens, first.max_new_tokens, step=1, precision=0, label="Length, in tokens"
        )
        temperature = gr.Slider(0, 2, first.temperature, step=0.05, label="Temperature", info="0 takes the best token")
        seed = gr.Textbox(label="Seed", placeholder="random")
    return [frames, start, end, drafter, keep, length, temperature, seed]


def _locating(studio: Studio) -> tuple[list[Any], gr.Button, gr.HTML]:
    """The query, the shape and what writes it; their button; and the place for the result."""
    with gr.Accordion("Boxes and paths", open=False):
        query = gr.Textbox(label="What to locate", placeholder="the red ball")
        shape = gr.Radio(list(studio.shapes), value=next(iter(studio.shapes)), label="As")
        about = "The shape head is not verified, and takes as many frames as it was trained on"
        writer = gr.Radio(
            list(WRITERS), value=next(iter(WRITERS)), label="Written by", info=about, visible=bool(studio.head)
        )
        return [query, shape, writer], gr.Button("Locate", size="md"), gr.HTML(elem_id="found")


def build(studio: Studio, examples: Path) -> gr.Blocks:
    with gr.Blocks(title="parallelvlm", analytics_enabled=False, delete_cache=(SWEEP_SECONDS, UPLOAD_SECONDS)) as page:
        about = f"Ask about a video. The answer is that of {views.escape(Path(studio.name).name)}, token for token."
        gr.HTML(f"<h1>parallelvlm</h1><p>{about}</p>", elem_id="title")
        question = gr.Textbox(
            QUESTION,
            label="Question",
            show_label=False,
            placeholder="Ask about the video",
            container=False,
            elem_id="question",
            render=False,
        )
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                # With no `format` and with its sound left in, Gradio hands over the file as it came.
                webcam = gr.WebcamOptions(mirror=False)
                video = gr.Video(label="Video", height=250, include_audio=True, webcam_options=webcam, elem_id="video")
                file = gr.UploadButton("Or a file of any other kind", size="sm", elem_id="file")
                labels = ["A bouncing ball", "Two shapes"]
                gr.Examples(_examples(examples), [video, question], example_labels=labels, api_visibility="private")
                settings = _settings(studio)
            with gr.Column(scale=3, min_width=300):
                chat = gr.HTML(views.WELCOME, elem_id="chat", container=True, padding=True, min_height=150)
                gr.HTML(views.LEGEND)
                question.render()
                with gr.Row():
                    ask = gr.Button("Ask", variant="primary", size="md", min_width=56)
                    stop = gr.Button("Stop", interactive=False, size="md", min_width=56)
                    race = gr.Button("Race", size="md", min_width=56)
                    clear = gr.Button("Clear", size="md", min_width=56)
                status = gr.HTML(views.status(), elem_id="status")
                result = gr.HTML(elem_id="race")
                sought, locate, found = _locating(studio)
        frames = gr.HTML(elem_id="frames")

        parts = Parts(chat, status, frames, result, found, question, ask, race, locate, stop)
        events, asked = Events(studio, parts), [video, file, question, *settings]
        private: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
        quick: dict[str, Any] = private | {"concurrency_limit": None}
        slow: dict[str, Any] = {"concurrency_id": "model", "concurrency_limit": WAITING}
        gr.on([ask.click, question.submit], events.converse, asked, list(parts), **private, **slow)
        race.click(events.race, asked, list(parts), **private, **slow)
        gr.on(
            [locate.click, sought[0].submit],
            events.locate,
            [video, file, *sought, *settings],
            list(parts),
            **private,
            **slow,
        )
        stop.click(events.stop, queue=False, **private)
        clear.click(events.clear, None, list(parts), **quick)
        # The player's file comes first, so whichever of the two is filled empties the other.
        file.upload(lambda: None, None, video, **quick).then(events.choose, [video, file], list(parts), **quick)
        video.change(events.choose, [video, file], list(parts), trigger_mode="always_last", **quick)
        video.clear(lambda: None, None, file, **quick).then(events.choose, [video, file], list(parts), **quick)
        page.unload(events.leave)

        hidden = [gr.File(label="video", visible=False), gr.Textbox(label="question", visible=False)]
        gr.Button(visible=False).click(
            events.ask_once, hidden, gr.Textbox(label="answer", visible=False), api_name="ask", **slow
        )
    blocks: gr.Blocks = page.queue(api_open=False, max_size=2 * WAITING)
    return blocks


def serve(studio: Studio, host: str, port: int | None, share: bool, max_upload_mb: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    with tempfile.TemporaryDirectory() as examples:
        page = build(studio, Path(examples))
        studio.visits.spare_examples()
        _, address, public = page.launch(
            server_name=host,
            server_port=port,
            share=share,
            max_file_size=f"{max_upload_mb}mb",
            theme=gr.themes.Default(primary_hue="emerald", font=FONTS, font_mono=["ui-monospace", "monospace"]),
            css_paths=Path(__file__).with_name("style.css"),
            footer_links=["api"],
            enable_monitoring=False,
            ssr_mode=False,
            prevent_thread_lock=True,
            quiet=True,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a service manager's stop cleans up too
        note(f"The demo is at {address}" + (f" and {public}" if public else "") + " (Ctrl-C ends it)")
        page.block_thread()
