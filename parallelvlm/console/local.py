"""`ask`, `chat` and `locate` in this process, up to their first question."""

import argparse
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from parallelvlm import options
from parallelvlm.answer import Answer
from parallelvlm.console.arguments import Keywords, chosen, given, load_decoder, open_checkpoint
from parallelvlm.console.terminal import Bars, basis, note, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.options import (
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
)
from parallelvlm.options.speech import SpeechOptions

if TYPE_CHECKING:
    from parallelvlm import VideoSpecDecoder
    from parallelvlm.models.loading import Checkpoint
    from parallelvlm.speech import Transcript
    from parallelvlm.video import Video, VideoFile
    from parallelvlm.video.source import Source


class Prepared(NamedTuple):
    decoder: "VideoSpecDecoder"
    about: Keywords  # the video, and what to take of it
    generation: Keywords

    def basis(self, answer: Answer) -> str:
        return basis(answer, self.about["select"], self.about.get("transcript"))


def _peek(source: "Source | VideoFile", frames: FrameOptions) -> "Video | VideoFile":
    """Opens a file to check it. If it will be opened again for the real read, its warnings are left for then."""
    from parallelvlm.video import VideoFile, open_video

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        video = open_video(source, replace(frames, reader="pyav"))
    for warning in caught if isinstance(video, VideoFile) and frames.reader == "pyav" else ():
        warnings.warn(warning.message, stacklevel=1)
    return video


def _check_prompt(
    checkpoint: "Checkpoint",
    source: "Source | VideoFile",
    frames: FrameOptions,
    question: str,
    arguments: argparse.Namespace,
    locating: bool,
) -> str | None:
    """Before any weight is loaded: refuses a prompt that cannot fit, and says what a long one will wait for.

    Returns the `select` to use, whose default depends on the video's length.
    """
    from parallelvlm.console.waiting import expected_wait
    from parallelvlm.models.loading import choose_device, choose_dtype
    from parallelvlm.models.template import Template, first_turn
    from parallelvlm.prompts.frame_choice import FrameChooser, PromptMedia, even_frames

    family, device = checkpoint.family, choose_device(arguments.device)
    chooser = FrameChooser(Template(checkpoint.processor, family).given(chosen(arguments, PromptOptions)), device.type)
    frames = frames.with_default_count(even_frames(device.type)) if locating else frames
    prompt = first_turn(question, arguments.system)
    must_fit = not getattr(arguments, "skip_static", False)  # else the prompt may have fewer frames
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the decoder will give them
        frames = chooser.with_default_selection(source, frames)
        if frames.select == "changes" and sys.stderr.isatty():
            note("looking for where the video changes; --select even skips that")
        select = None if frames.select == "question" else frames.select  # it takes no more than the even frames
        video = chooser.choose_for(prompt, source, replace(frames, reader="pyav", select=select), must_fit)
    if must_fit:
        family.room_after(chooser.tokens(prompt, PromptMedia([video]))[0])
    dtype = choose_dtype(arguments.dtype, device, family.config)
    wait = expected_wait(chooser, video, prompt, device, dtype, arguments.precision)
    if wait.is_long:
        at_most = "up to " if frames.select == "question" else ""
        count = "--fps" if frames.fps else "--num-frames"
        note(
            f"reading {at_most}{wait}; to shorten that, lower {count} or --max-visual-tokens, or give --start and --end"
        )
    return frames.select


def _transcript(
    arguments: argparse.Namespace, source: "Source", speech: SpeechOptions, frames: FrameOptions
) -> "Transcript":
    """It comes before the video model is loaded, so the two models never take memory at once."""
    from parallelvlm.models.loading import choose_device
    from parallelvlm.speech.transcriber import Transcriber

    transcriber = Transcriber(choose_device(arguments.device), chosen(arguments, HubOptions))
    with closing(Bars()) as bars:
        return transcriber.transcript(source, speech, frames.time_range, bars)


def _checked_checkpoint(arguments: argparse.Namespace) -> "Checkpoint":
    quiet_loading()
    from parallelvlm.models.loading import choose_device

    if index := getattr(arguments, "index", None):
        from parallelvlm.index.video_index import VideoIndex

        VideoIndex(index, device=arguments.device, create=False)  # only to check it, which loads no model
    choose_device(arguments.device)
    return open_checkpoint(arguments)


def _advise_on_drafter(arguments: argparse.Namespace, checkpoint: "Checkpoint") -> None:
    from parallelvlm.drafting.pairs import known_drafter, published_drafter
    from parallelvlm.drafting.source import DraftSource
    from parallelvlm.locating.head import is_head_config

    if is_head_config(DraftSource(checkpoint, arguments.draft_model).settings):
        warnings.warn(f"{arguments.draft_model} is a shape head, which only `locate` uses", stacklevel=1)
    # The default model has a better drafter bundled.
    unaided = arguments.drafter == "auto" and not arguments.draft_model and arguments.model != options.DEFAULT_MODEL
    if unaided and (known := published_drafter(arguments.model) or known_drafter(arguments.model)):
        note(f"hint: --draft-model {known} may speed up long answers")


def prepare(arguments: argparse.Namespace, question: str, locating: bool = False) -> Prepared:
    """Each check comes before as much of the slow work as it can."""
    frames = chosen(arguments, ScoringOptions).applied_to(chosen(arguments, FrameOptions))
    generation = given(arguments, GenerationOptions)
    about = given(arguments, FrameOptions) | given(arguments, RedundancyOptions) | given(arguments, PromptOptions)
    about |= given(arguments, ScoringOptions)
    chosen(arguments, DraftOptions)
    speech = chosen(arguments, SpeechOptions)
    from parallelvlm.console.head_start import head_start
    from parallelvlm.video import VideoFile
    from parallelvlm.video.render import sample_clip
    from parallelvlm.video.source import Source

    if arguments.video == "-" and (sys.stdin.isatty() or arguments.tensor_parallel):
        raise OptionError("the video - is read from a pipe or a redirected file, by a single process")
    source = Source(
        sample_clip() if arguments.video is None else sys.stdin.buffer if arguments.video == "-" else arguments.video
    )
    peeked = _peek(source, frames)
    opened = peeked if isinstance(peeked, VideoFile) else source  # so that a file is indexed once
    with head_start(arguments, peeked, frames):
        checkpoint = _checked_checkpoint(arguments)
        about["select"] = _check_prompt(checkpoint, opened, frames, question, arguments, locating)
    if speech.transcript is not None:
        heard = _transcript(arguments, source, speech, frames)
        about |= {"transcript": heard, "max_transcript_tokens": speech.max_transcript_tokens}
    decoder = load_decoder(arguments, checkpoint)
    if not locating:
        _advise_on_drafter(arguments, checkpoint)
    video = source if arguments.reader == "decord" else opened
    return Prepared(decoder, about | {"video": video}, generation)
