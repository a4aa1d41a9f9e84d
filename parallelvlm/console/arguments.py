"""The options that the commands share. Each flag is the Python argument of the same name."""

import argparse
import csv
import json
import sys
import tempfile
import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from parallelvlm import options
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError, first_line, printable, system_reason, without_secrets
from parallelvlm.options import (
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    MemoryOptions,
    RedundancyOptions,
    WeightOptions,
)

if TYPE_CHECKING:
    from parallelvlm import VideoSpecDecoder
    from parallelvlm.models.loading import Checkpoint
    from parallelvlm.video import Video, VideoFile
    from parallelvlm.video.source import Source

Keywords = dict[str, Any]
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(without_secrets(message))}\n")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=options.DEFAULT_MODEL, help="hub id or folder (default: %(default)s)")
    group.add_argument("--adapter", metavar="LORA", help="the hub id or folder of an adapter to merge into it")
    group.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    group.add_argument(
        "--dtype", "--torch-dtype", default="auto", choices=options.DTYPES, help="auto is float32 on a CPU"
    )
    group.add_argument(
        "--precision",
        default="exact",
        choices=options.PRECISIONS,
        help="fast runs the vision tower and the prefill in 8 bits on a CPU, and is lossy (default: exact)",
    )
    add = parser.add_argument_group("loading, as in transformers").add_argument
    add("--revision", metavar="NAME", help="a branch, a tag or a commit of the model")
    add("--token", help="for a private or gated model; HF_TOKEN does the same, and stays out of the process list")
    add("--cache-dir", metavar="DIR", help="where downloads are kept")
    add("--local-files-only", action="store_true", help="use the cache, and never ask the hub")
    add("--attn-implementation", metavar="NAME", help="for the vision tower, such as sdpa or flash_attention_2")
    add("--quantization-config", type=json.loads, metavar="JSON", help="""such as '{"load_in_4bit": true}'""")


def open_checkpoint(arguments: argparse.Namespace) -> "Checkpoint":
    from parallelvlm.models.loading import Checkpoint

    hub, weights = HubOptions(**given(arguments, HubOptions)), WeightOptions(**given(arguments, WeightOptions))
    return Checkpoint.open(arguments.model, hub, weights)


def add_memory_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory").add_argument
    add("--prefill-cache-mb", type=float, metavar="N", help="for what later requests may reuse (default: 2048)")
    add(
        "--batch-memory-mb", type=float, metavar="N", help="for running requests' KV caches (default: half of the free)"
    )


def add_spread_options(parser: argparse.ArgumentParser, tensor_parallel: bool = True) -> None:
    group = parser.add_argument_group("a model that is larger than one card")
    group.add_argument("--device-map", choices=DEVICE_MAPS, help="spread its layers, through accelerate")
    if tensor_parallel:
        group.add_argument("--tensor-parallel", action="store_true", help="shard each layer; needs torchrun")


def add_draft_options(parser: argparse.ArgumentParser, drafter: bool = True) -> None:
    group = parser.add_argument_group("drafting, which changes the speed and never the answer")
    if drafter:
        group.add_argument("--drafter", default="auto", choices=options.DRAFTERS, help="(default: auto)")
    group.add_argument("--draft-model", metavar="MODEL", help="the drafter's hub id or folder")
    group.add_argument("--draft-device", metavar="DEVICE", help="where to run it (default: beside the model)")
    group.add_argument("--keep-ratio", type=float, metavar="X", help="share of visual tokens it sees (default: 0.1)")
    group.add_argument("--selector", choices=options.SELECTORS, help="how they are chosen (default: uv)")
    group.add_argument("--draft-size", type=int, metavar="N", help="tokens in a draft (default: from measured costs)")
    group.add_argument("--schedule", choices=options.SCHEDULES, help="whether drafting overlaps verifying")


def add_frame_options(parser: argparse.ArgumentParser, stretch: bool = True) -> None:
    group = parser.add_argument_group("frames")
    group.add_argument("--num-frames", type=int, metavar="N", help="evenly spaced (default: as the model samples them)")
    group.add_argument("--fps", type=float, metavar="X", help="frames a second, in place of --num-frames")
    if stretch:
        group.add_argument("--start", metavar="TIME", help="seconds, or a time such as 1:30")
        group.add_argument("--end", metavar="TIME")
    group.add_argument("--max-pixels", type=int, metavar="N", help="scale larger frames down to this many")
    group.add_argument(
        "--max-visual-tokens", type=int, metavar="N", help="lower the frames' size, and then their number, to this"
    )
    group.add_argument("--reader", choices=options.READERS, help="decord gives published benchmarks' frames")


def add_redundancy_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("leaving out what the video repeats, which is lossy")
    group.add_argument("--skip-static", action="store_true", help="skip a frame that is nearly the one before it")
    group.add_argument("--video-pruning-rate", type=float, metavar="X", help="drop this share of the visual tokens")


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation (defaults: the model's generation_config)")
    group.add_argument("--system", metavar="TEXT", help="a system prompt")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: 256)")
    group.add_argument("--min-new-tokens", type=int, metavar="N")
    group.add_argument("--do-sample", action=argparse.BooleanOptionalAction, help="sample, or take the best token")
    group.add_argument("--temperature", type=float, metavar="X")
    group.add_argument("--top-k", type=int, metavar="N")
    group.add_argument("--top-p", type=float, metavar="X")
    group.add_argument("--repetition-penalty", type=float, metavar="X")
    group.add_argument(
        "--stop-strings", action="append", metavar="TEXT", help="end the answer on this; may be repeated"
    )
    group.add_argument("--seed", type=int, metavar="N", help="gives one sampled answer, whatever the drafter")
    group.add_argument("--ignore-eos", action="store_true", help="go on to --max-new-tokens")
    add = parser.add_argument_group("structured output").add_argument
    add("--json-schema", type=_json_schema, metavar="FILE", help="the answer fits this schema: a file, or JSON itself")
    add("--choices", type=_choices, metavar="A,B", help="the answer is one of these; quote one that has a comma")
    add("--logprobs", type=int, metavar="N", help="in JSON output: each token's log-probability, and the N likeliest")


def _json_schema(given: str) -> Any:
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {given}: {system_reason(error)}") from error
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {first_line(error)}") from error


def _choices(given: str) -> list[str]:
    return [choice.strip() for row in csv.reader(given.splitlines(), skipinitialspace=True) for choice in row]


def given(arguments: argparse.Namespace, kind: type[Any]) -> Keywords:
    """The flags that were given for an options class, once it has checked them."""
    values = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}
    values = {name: value for name, value in values.items() if value is not None}
    if isinstance(checked := kind(**values), FrameOptions):
        checked.check_one_count()
    return values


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
) -> None:
    """Before any weight is loaded: refuses a prompt that cannot fit, and says what a long one will wait for."""
    from parallelvlm.console.waiting import expected_wait
    from parallelvlm.models.frame_choice import FrameChooser, PromptMedia
    from parallelvlm.models.loading import choose_device, choose_dtype
    from parallelvlm.models.template import first_turn

    family, device = checkpoint.family, choose_device(arguments.device)
    chooser = FrameChooser(checkpoint.processor, family, device.type)
    prompt = first_turn(question, arguments.system)
    must_fit = not getattr(arguments, "skip_static", False)  # else the prompt may have fewer frames
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the decoder will give them
        video = chooser.choose_for(prompt, source, replace(frames, reader="pyav"), must_fit)
    if must_fit:
        family.room_after(chooser.tokens(prompt, PromptMedia([video]))[0])
    dtype = choose_dtype(arguments.dtype, device, family.config)
    wait = expected_wait(chooser, video, prompt, device, dtype, arguments.precision)
    if wait.is_long:
        count = "--fps" if frames.fps else "--num-frames"
        note(f"reading {wait}; to shorten that, lower {count} or --max-visual-tokens, or give --start and --end")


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
    frames, generation, _ = (given(arguments, kind) for kind in (FrameOptions, GenerationOptions, DraftOptions))
    redundancy = given(arguments, RedundancyOptions)
    from parallelvlm.video import VideoFile
    from parallelvlm.video.render import sample_clip
    from parallelvlm.video.source import Source

    if arguments.video == "-" and (sys.stdin.isatty() or arguments.tensor_parallel):
        raise OptionError("the video - is read from a pipe or a redirected file, by a single process")
    source = Source(
        sample_clip() if arguments.video is None else sys.stdin.buffer if arguments.video == "-" else arguments.video
    )
    peeked = _peek(source, FrameOptions(**frames))
    opened = peeked if isinstance(peeked, VideoFile) else source  # so that a file is indexed once
    quiet_loading()
    from parallelvlm.draft_models import kind_of
    from parallelvlm.models.frame_choice import even_frames
    from parallelvlm.models.loading import choose_device
    from parallelvlm.models.pairs import known_drafter

    device, checkpoint = choose_device(arguments.device), open_checkpoint(arguments)
    asked = FrameOptions(**frames)
    asked = asked.with_default_count(even_frames(device.type)) if locating else asked
    _check_prompt(checkpoint, opened, asked, question, arguments)
    decoder = load_decoder(arguments, checkpoint)

    if not locating and arguments.draft_model and kind_of(arguments.draft_model, checkpoint) == "head":
        warnings.warn(f"{arguments.draft_model} is a shape head, which only `locate` uses", stacklevel=1)
    # The default model has a better drafter bundled.
    unaided = arguments.drafter == "auto" and not arguments.draft_model and arguments.model != options.DEFAULT_MODEL
    if not locating and unaided and (small := known_drafter(arguments.model)):
        note(f"hint: --draft-model {small} may speed up long answers")
    video = source if arguments.reader == "decord" else opened
    return decoder, frames | redundancy | {"video": video, "system": arguments.system}, generation
