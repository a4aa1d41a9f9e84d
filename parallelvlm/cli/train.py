"""Train a block drafter for a model, from a folder of unlabelled videos."""

import argparse
from dataclasses import fields
from pathlib import Path

from parallelvlm.cli import arguments as shared
from parallelvlm.cli.terminal import note, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.training.folder import list_videos
from parallelvlm.training.recipe import DataRecipe, NetworkRecipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--videos", type=Path, required=True, metavar="FOLDER", help="searched with its subfolders")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
    parser.add_argument("--data", type=Path, metavar="DIR", help="for the target's answers (default: data in --out)")
    shared.add_model_options(parser)
    for title, recipe in (("the target's answers", DataRecipe), ("the drafter", NetworkRecipe)):
        group = parser.add_argument_group(title)
        for option in fields(recipe):
            flag, summary = (
                "--" + option.name.replace("_", "-"),
                f"{option.metadata['help']} (default: {option.default})",
            )
            group.add_argument(flag, type=type(option.default), metavar="N", help=summary)


def run(arguments: argparse.Namespace) -> int:
    data = DataRecipe(**shared.given(arguments, DataRecipe))
    network = NetworkRecipe(**shared.given(arguments, NetworkRecipe))
    out: Path = arguments.out
    list_videos(arguments.videos)
    if (out / "config.json").exists() and not any((out / own).exists() for own in ("state", "report.json")):
        raise OptionError(f"{out} holds a model that training would overwrite; give another --out")
    shared.make_folder(out)

    quiet_loading()
    from parallelvlm.cli.processes import start_processes
    from parallelvlm.models.loading import Checkpoint, choose_dtype
    from parallelvlm.training.run import train
    from parallelvlm.training.teacher import Answers

    accelerator, device = start_processes(arguments.device)
    checkpoint = Checkpoint.open(arguments.model)
    target = checkpoint.load(device, choose_dtype(arguments.dtype, device, checkpoint.family.config))
    answers = Answers(target, arguments.videos, arguments.data or out / "data", data, accelerator)
    answers.write()
    if report := train(target, answers, out, network, accelerator):
        rates = report["tokens_per_pass"]
        note(f"held-out tokens per pass: {rates['tree']:.2f} with trees and {rates['chain']:.2f} with chains")
        note(f"use it with: parallelvlm ask VIDEO --model {arguments.model} --draft-model {out}")
    accelerator.end_training()
    return 0
