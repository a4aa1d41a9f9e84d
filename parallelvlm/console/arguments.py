"""The options that the commands share. Each flag is the Python argument of the same name."""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from parallelvlm import options
from parallelvlm.console.terminal import Bars, note, quiet_loading
from parallelvlm.errors import OptionError, printable, without_secrets
from parallelvlm.options import (
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    MemoryOptions,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
    WeightOptions,
)
from parallelvlm.options.declaring import Options, SomeOptions, declarations
from parallelvlm.options.speech import SpeechOptions

if TYPE_CHECKING:
    from parallelvlm import VideoSpecDecoder
    from parallelvlm.models.loading import Checkpoint
    from parallelvlm.speech import Transcript
    from parallelvlm.video import Video, VideoFile
    from parallelvlm.video.source import Source

Keywords = dict[str, Any]
STRUCTURED = ("json_schema", "choices", "logprobs")  # these have a heading of their own
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(without_secrets(message))}\n")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(group: Any, kind: type[Options], only: Collection[str] = (), without: Collection[str] = ()) -> None:
    """Adds a class's options to a parser or to one of its groups. A flag that takes a value is None unless given."""
    for name, declared in declarations(kind).items():
        if declared.kind.flag is None or name in without or (only and name not in only):
            continue
        shows_default = declared.default is not None and declared.default is not False
        summary = declared.help + f" (default: {declared.default})" * shows_default
        group.add_argument(flag(name), help=summary.strip() or None, **declared.kind.flag)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=options.DEFAULT_MODEL, help="hub id or folder (default: %(default)s)")
    add_flags(group, WeightOptions, only=["adapter", "weights"])
    group.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    group.add_argument("--dtype", default="auto", choices=options.DTYPES, help="auto is float32 on a CPU")
    group.add_argument(
        "--precision",
        default="exact",
        choices=options.PRECISIONS,
        help="fast runs the vision tower and the prefill in 8 bits on a CPU, and is lossy (default: exact)",
    )
    group = parser.add_argument_group("loading, as in transformers")
    add_flags(group, HubOptions)
    add_flags(group, WeightOptions, without=["adapter", "weights"])


def open_checkpoint(arguments: argparse.Namespace) -> "Checkpoint":
    from parallelvlm.models.loading import Checkpoint

    return Checkpoint.open(arguments.model, chosen(arguments, HubOptions), chosen(arguments, WeightOptions))


def add_memory_options(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("memory"), MemoryOptions)


def add_spread_options(parser: argparse.ArgumentParser, tensor_parallel: bool = True) -> None:
    group = parser.add_argument_group("a model that is larger than one card")
    group.add_argument("--device-map", choices=DEVICE_MAPS, help="spread its layers, through accelerate")
    if tensor_parallel:
        group.add_argument("--tensor-parallel", action="store_true", help="shard each layer; needs torchrun")


def add_draft_options(parser: argparse.ArgumentParser, drafter: bool = True) -> None:
    group = parser.add_argument_group("drafting, which changes the speed and never the answer")
    if drafter:
        add_flags(group, DraftOptions, only=["drafter"])
        parser.set_defaults(drafter=DraftOptions.drafter)
    group.add_argument("--draft-model", metavar="MODEL", help="the drafter's hub id or folder")
    group.add_argument("--draft-device", metavar="DEVICE", help="where to run it (default: beside the model)")
    add_flags(group, DraftOptions, without=["drafter"])


def add_frame_options(parser: argparse.ArgumentParser, stretch: bool = True) -> None:
    add_flags(parser.add_argument_group("frames"), FrameOptions, without=() if stretch else ("start", "end"))


def add_redundancy_options(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("leaving out what the video repeats, which is lossy"), RedundancyOptions)


def add_speech_options(parser: argparse.ArgumentParser, transcript: str = "none") -> None:
    add_flags(parser.add_argument_group(f"speech (default: --transcript {transcript})"), SpeechOptions)
    parser.set_defaults(transcript=transcript)


def add_asking_options(parser: argparse.ArgumentParser, transcript: str = "none") -> None:
    """Those of `generate`."""
    add_frame_options(parser)
    add_flags(parser.add_argument_group("selecting by the question"), ScoringOptions)
    add_speech_options(parser, transcript)
    add_redundancy_options(parser)
    group = parser.add_argument_group("generation (defaults: the model's generation_config)")
    add_flags(group, PromptOptions)
    add_flags(group, GenerationOptions, without=STRUCTURED)
    add_flags(parser.add_argument_group("structured output"), GenerationOptions, only=STRUCTURED)


def given(arguments: argparse.Namespace, kind: type[Any]) -> Keywords:
    """The flags that were given for an options class, once it has checked them."""
    values = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}
    values = {name: value for name, value in values.items() if value is not None}
    if isinstance(checked := kind(**values), FrameOptions):
        checked.check_one_count()
    return values


def chosen(arguments: argparse.Namespace, kind: type[SomeOptions]) -> SomeOptions:
    return kind(**given(arguments, kind))


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise OptionError(f"cannot make the folder {path}: {error.strerror}") from error


def add_video(parser: argparse.ArgumentParser, stdin: bool) -> None:
    kinds = "a video, a picture or a .npy array of frames" + "; - reads stdin" * stdin
    parser.add_argument("video", nargs="?", help=f"{kinds} (default: a small rendered sample)")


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
) -> str | None:
    """Before any weight is loaded: refuses a prompt that cannot fit, and says what a long one will wait for.

    Returns the `select` to use, whose default depends on the video's length.
    """
    from parallelvlm.console.waiting import expected_wait
    from parallelvlm.models.loading import choose_device, choose_dtype
    from parallelvlm.models.template import Template, first_turn
    from parallelvlm.prompts.frame_choice import FrameChooser, PromptMedia

    family, device = checkpoint.family, choose_device(arguments.device)
    chooser = FrameChooser(Template(checkpoint.processor, family).given(arguments.chat_template_kwargs), device.type)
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
    from parallelvlm.speech import Transcriber

    transcriber = Transcriber(choose_device(arguments.device), chosen(arguments, HubOptions))
    with closing(Bars()) as bars:
        return transcriber.transcript(source, speech, frames.time_range, bars)


def token_limit(
    arguments: argparse.Namespace, checkpoint: "Checkpoint", begun: Mapping[str, Any] | None = None
) -> int | None:
    """`--max-new-tokens`, or else room to think for a model that does. A run that has `begun` keeps its limit."""
    from parallelvlm.models.template import Template

    template = Template(checkpoint.processor, checkpoint.family).given(getattr(arguments, "chat_template_kwargs", None))
    limit: int | None = getattr(arguments, "max_new_tokens", None)
    if limit is None and template.thinks_after(template.any_prompt()):
        return begun.get("max_new_tokens") if begun else options.THINKING_TOKENS
    return limit


def load_decoder(arguments: argparse.Namespace, model: "Checkpoint") -> "VideoSpecDecoder":
    from parallelvlm import VideoSpecDecoder

    names = ("draft_model", "draft_device", "device", "dtype", "device_map", "tensor_parallel", "precision")
    loading = {name: value for name, value in vars(arguments).items() if name in names}
    loading |= given(arguments, DraftOptions) | given(arguments, MemoryOptions)
    return VideoSpecDecoder.from_pretrained(model, **loading)


def prepare(
    arguments: argparse.Namespace, question: str, locating: bool = False
) -> tuple["VideoSpecDecoder", Keywords, Keywords]:
    """The decoder, and the video's and the generation's arguments. Each check comes before the slow work it can."""
    frames = chosen(arguments, ScoringOptions).applied_to(chosen(arguments, FrameOptions))
    generation = given(arguments, GenerationOptions)
    about = given(arguments, FrameOptions) | given(arguments, RedundancyOptions) | given(arguments, PromptOptions)
    about |= given(arguments, ScoringOptions)
    chosen(arguments, DraftOptions)
    speech = chosen(arguments, SpeechOptions)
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
    quiet_loading()
    from parallelvlm.drafting.pairs import known_drafter, published_drafter
    from parallelvlm.drafting.source import DraftSource
    from parallelvlm.locating.head import is_head_config
    from parallelvlm.models.loading import choose_device
    from parallelvlm.prompts.frame_choice import even_frames

    if about.get("index"):
        from parallelvlm.index.video_index import VideoIndex

        VideoIndex(about["index"], device=arguments.device, create=False)  # only to check it, which loads no model
    device, checkpoint = choose_device(arguments.device), open_checkpoint(arguments)
    asked = frames.with_default_count(even_frames(device.type)) if locating else frames
    about["select"] = arguments.select = _check_prompt(checkpoint, opened, asked, question, arguments)
    arguments.heard = None if speech.transcript is None else _transcript(arguments, source, speech, frames)
    if arguments.heard:
        about |= {"transcript": arguments.heard, "max_transcript_tokens": speech.max_transcript_tokens}
    decoder = load_decoder(arguments, checkpoint)

    if not locating and is_head_config(DraftSource(checkpoint, arguments.draft_model).settings):
        warnings.warn(f"{arguments.draft_model} is a shape head, which only `locate` uses", stacklevel=1)
    # The default model has a better drafter bundled.
    unaided = arguments.drafter == "auto" and not arguments.draft_model and arguments.model != options.DEFAULT_MODEL
    if not locating and unaided and (known := published_drafter(arguments.model) or known_drafter(arguments.model)):
        note(f"hint: --draft-model {known} may speed up long answers")
    video = source if arguments.reader == "decord" else opened
    return decoder, about | {"video": video}, generation
