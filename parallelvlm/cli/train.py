"""Train a block drafter from a folder of unlabelled videos, or a shape head from labelled ones."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.training.folder import list_videos
from parallelvlm.training.manifest import read_manifest
from parallelvlm.training.recipe import DataRecipe, NetworkRecipe, ShapeRecipe

if TYPE_CHECKING:
    from parallelvlm.models import Vlm

SHAPE_DEFAULTS = {option.name: option.default for option in fields(ShapeRecipe)}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--videos", type=Path, metavar="FOLDER", help="searched with its subfolders")
    source.add_argument("--shapes", type=Path, metavar="MANIFEST", help="a table of video, query, and box or path")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
    parser.add_argument("--data", type=Path, metavar="DIR", help="for the target's outputs (default: data in --out)")
    shared.add_model_options(parser)
    for title, recipe in (("the target's answers", DataRecipe), ("the drafter", NetworkRecipe)):
        group = parser.add_argument_group(title)
        for option in fields(recipe):
            for_shapes = f"{SHAPE_DEFAULTS[option.name]}" if option.name in SHAPE_DEFAULTS else "not"
            summary = f"{option.metadata['help']} (default: {option.default}; {for_shapes} with --shapes)"
            group.add_argument(_flag(option.name), type=type(option.default), metavar="N", help=summary)


def run(arguments: argparse.Namespace) -> int:
    accelerator = _train_head(arguments) if arguments.shapes else _train_drafter(arguments)
    accelerator.end_training()
    return 0


def _start(arguments: argparse.Namespace) -> tuple["Vlm", Any]:
    """The target, and the `Accelerator`."""
    out: Path = arguments.out
    config = out / "config.json"
    if config.exists() and not any((out / own).exists() for own in ("state", "report.json")):
        raise OptionError(f"{out} holds a model that training would overwrite; give another --out")
    from parallelvlm.locating.head import is_head_config
    from parallelvlm.models.loading import Checkpoint, choose_dtype
    from parallelvlm.storage import read_json

    repair = "delete it and run the same command again, which writes it anew"
    if config.exists() and is_head_config(read_json(config, repair)) != bool(arguments.shapes):
        raise OptionError(f"{out} holds a {'block drafter' if arguments.shapes else 'shape head'}; give another --out")
    shared.make_folder(out)
    quiet_loading()
    from parallelvlm.console.processes import start_processes

    accelerator, device = start_processes(arguments.device)
    checkpoint = Checkpoint.open(arguments.model)
    dtype = choose_dtype(arguments.dtype, device, checkpoint.family.config)
    return checkpoint.load(device, dtype, precision=arguments.precision), accelerator


def _train_drafter(arguments: argparse.Namespace) -> Any:
    data = DataRecipe(**shared.given(arguments, DataRecipe))
    network = NetworkRecipe(**shared.given(arguments, NetworkRecipe))
    list_videos(arguments.videos)
    (target, accelerator), out = _start(arguments), arguments.out
    from parallelvlm.training.run import train
    from parallelvlm.training.teacher import Answers

    answers = Answers(target, arguments.videos, arguments.data or out / "data", data, accelerator)
    answers.write()
    if report := train(target, answers, out, network, accelerator):
        rates = report["tokens_per_pass"]
        note(f"held-out tokens per pass: {rates['tree']:.2f} with trees and {rates['chain']:.2f} with chains")
        note(f"use it with: parallelvlm ask VIDEO --model {arguments.model} --draft-model {out}")
    return accelerator


def _train_head(arguments: argparse.Namespace) -> Any:
    for name in shared.given(arguments, DataRecipe) | shared.given(arguments, NetworkRecipe):
        if name not in SHAPE_DEFAULTS:
            raise OptionError(f"{_flag(name)} does not apply to --shapes")
    recipe, labels = ShapeRecipe(**shared.given(arguments, ShapeRecipe)), read_manifest(arguments.shapes)
    (target, accelerator), out = _start(arguments), arguments.out
    from parallelvlm.training.shape_head import describe, train_head
    from parallelvlm.training.sights import Sights

    sights = Sights(target, labels, arguments.data or out / "data", recipe, accelerator)
    sights.write()
    if report := train_head(target, sights, out, recipe, accelerator):
        note(describe(report["held_out"]))
        note(f"use it with: parallelvlm locate VIDEO QUERY --one-pass --model {arguments.model} --draft-model {out}")
    return accelerator
