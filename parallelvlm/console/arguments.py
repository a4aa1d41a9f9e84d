"""The options that the commands share. Each flag is the Python argument of the same name."""

import argparse
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from parallelvlm import options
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


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        metavar="URL",
        default=os.environ.get("PARALLELVLM_SERVER"),
        help="ask a running `parallelvlm serve`; PARALLELVLM_SERVER does the same, and PARALLELVLM_API_KEY is its key",
    )
    parser.set_defaults(default_of=parser.get_default)


def add_video(parser: argparse.ArgumentParser, stdin: bool) -> None:
    kinds = "a video, a picture or a .npy array of frames" + "; - reads stdin" * stdin
    parser.add_argument("video", nargs="?", help=f"{kinds} (default: a small rendered sample)")


def token_limit(
    arguments: argparse.Namespace, checkpoint: "Checkpoint", begun: Mapping[str, Any] | None = None
) -> int | None:
    """`--max-new-tokens`, or else room to think for a model that does. A run that has `begun` keeps its limit."""
    from parallelvlm.models.template import Template

    template = Template(checkpoint.processor, checkpoint.family).given(chosen(arguments, PromptOptions))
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
