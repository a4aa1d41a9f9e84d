"""Find the box or the path of something in a video, with a Qwen model or a shape head."""

import argparse
import json
import warnings
from contextlib import closing

from parallelvlm.console import arguments as shared
from parallelvlm.console.local import prepare
from parallelvlm.console.terminal import Bars, location_figures, note
from parallelvlm.errors import OptionError
from parallelvlm.locating.shapes import ShapeOptions
from parallelvlm.options import PromptOptions, check_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("video", help="a video, a picture or a .npy array of frames; - reads stdin")
    parser.add_argument("query", help='what to find, such as "the red ball"')
    parser.add_argument("--json", action="store_true", help="print found, points and the other fields as JSON")
    group = parser.add_argument_group("the shape")
    shared.add_flags(group, ShapeOptions)
    shared.add_flags(group, PromptOptions)
    shared.add_frame_options(parser)
    shared.add_model_options(parser)
    shared.add_spread_options(parser)
    group = parser.add_argument_group("drafting")
    group.add_argument("--drafter", default="auto", choices=("auto", "none"), help="none writes token by token")
    group.add_argument("--draft-model", metavar="MODEL", help="a shape head's hub id or folder")


def _warn_if_untrained(name: str, options: ShapeOptions) -> None:
    """It is no error, since the checkpoint may have been fine-tuned."""
    from parallelvlm.models.families import FAMILIES

    family = next(family for family in FAMILIES.values() if family.name == name)
    if (family.trained_to_locate and options.shape == "box") or (options.one_pass and not options.guard):
        return
    skill = "write paths" if family.trained_to_locate else "locate things"
    if options.one_pass:
        advice = "--guard 0 keeps it from redoing what the head is unsure of"
    else:
        other_model = "a Qwen model, or " * (options.shape == "box")
        advice = f"its shape will mean little; use {other_model}a shape head (`parallelvlm train --shapes`)"
    warnings.warn(f"{family.name} was not trained to {skill}, so {advice}", stacklevel=1)


def run(arguments: argparse.Namespace) -> int:
    check_text("the query", arguments.query)
    shape = shared.given(arguments, ShapeOptions)
    if arguments.one_pass != bool(arguments.draft_model):
        raise OptionError("--one-pass and --draft-model go together; `parallelvlm train --shapes` makes a shape head")
    if "points" in shape and arguments.shape != "path":
        raise OptionError("--points needs --shape path")
    if "guard" in shape and not arguments.one_pass:
        raise OptionError("--guard needs --one-pass")
    decoder, about, _ = prepare(arguments, arguments.query, locating=True)
    _warn_if_untrained(decoder.family, ShapeOptions(**shape))
    with closing(Bars()) as bars:
        location = decoder.locate(query=arguments.query, on_progress=bars, **shape, **about)
    if arguments.json:
        print(json.dumps(vars(location) | {"found": location.found, "stats": location.stats.to_dict()}))
    elif location.found:
        print("\n".join(" ".join(f"{value:.4f}" for value in point) for point in location.points))
    note(location_figures(location))
    return 0
