"""The options that the commands share. Each flag is the Python argument of the same name."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NoReturn

from parallelvlm import options
from parallelvlm.cli.terminal import note, quiet_loading
from parallelvlm.options import DraftOptions, FrameOptions, GenerationOptions

if TYPE_CHECKING:
    from parallelvlm import VideoSpecDecoder

Keywords = dict[str, Any]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=options.DEFAULT_MODEL, help="hub id or folder (default: %(default)s)")
    group.add_argument("--device", default="auto", help="such as cpu or cuda:1 (default: auto)")
    group.add_argument("--dtype", default="auto", choices=options.DTYPES, help="auto is float32 on a CPU")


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


def add_frame_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("frames")
    group.add_argument("--num-frames", type=int, metavar="N", help="(default: 8 on a CPU, 32 on a GPU)")
    group.add_argument("--fps", type=float, metavar="X", help="frames a second, in place of --num-frames")
    group.add_argument("--start", type=float, metavar="SECONDS")
    group.add_argument("--end", type=float, metavar="SECONDS")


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


def given(arguments: argparse.Namespace, kind: type[Any]) -> Keywords:
    """The flags that were given for an options class, once it has checked them."""
    values = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}
    values = {name: value for name, value in values.items() if value is not None}
    kind(**values)
    return values


def prepare(arguments: argparse.Namespace, video: Any, question: str) -> tuple["VideoSpecDecoder", Keywords, Keywords]:
    """The decoder, and the video's and the generation's arguments. Each check comes before the slow work it can."""
    frames, generation, drafting = (given(arguments, kind) for kind in (FrameOptions, GenerationOptions, DraftOptions))
    from parallelvlm.video.file import peek

    peek(video, FrameOptions(**frames))
    quiet_loading()
    from parallelvlm import VideoSpecDecoder
    from parallelvlm.models.loading import Checkpoint, choose_device
    from parallelvlm.models.pairs import known_drafter
    from parallelvlm.models.template import Template
    from parallelvlm.subject import with_default_count

    device, checkpoint = choose_device(arguments.device), Checkpoint.open(arguments.model)
    file = peek(video, with_default_count(FrameOptions(**frames), device))
    Template(checkpoint.processor, checkpoint.family).check_fit(file, question, arguments.system)
    drafting |= {name: getattr(arguments, name) for name in ("draft_model", "dtype", "draft_device")}
    decoder = VideoSpecDecoder.from_pretrained(checkpoint, device=device, **drafting)

    # The default model has a better drafter bundled.
    unaided = arguments.drafter == "auto" and not arguments.draft_model and arguments.model != options.DEFAULT_MODEL
    if unaided and (small := known_drafter(arguments.model)):
        note(f"hint: --draft-model {small} may speed up long answers")
    return decoder, frames | {"system": arguments.system}, generation
