"""Measures the figures of the README and docs/benchmarks.md, and writes them there.

Each section is one run of a suite in a fresh process. A finished one is kept until the code or the machine changes.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import torch

from parallelvlm import __version__
from parallelvlm.console.terminal import note
from parallelvlm.errors import OptionError
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import command, harness, pages
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.benchmarks.sections import SECTIONS, Plan, Setting
from parallelvlm.options import check_choice
from parallelvlm.system.storage import read_record, write_json

FORMAT_VERSION = 1
SOURCES = ("*.py", "*.c", "*.h", "*.safetensors", ":!tests")
Section = dict[str, Any]


def source_commit() -> str:
    """The last commit that changed the code. Outside a checkout it is the version."""

    def git(*words: str) -> str:
        folder = Path(__file__).resolve().parents[2]
        return subprocess.run(
            ["git", *words, "--", *SOURCES], cwd=folder, capture_output=True, text=True
        ).stdout.strip()

    try:
        commit = git("log", "-1", "--format=%h")
        return commit + " with changes" * bool(git("status", "--porcelain")) if commit else __version__
    except OSError:
        return __version__


def _run_suite(words: list[str], scratch: Path) -> Section:
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    if words[0] != "answers":
        report = command.measure(parser.parse_args(words))
        assert isinstance(report, Report)
        return {"parts": [part._asdict() if isinstance(part, Table) else part for part in report.parts]}
    command.measure(parser.parse_args([*words, "--no-memory", "--json", str(scratch)]))
    methods = json.loads(scratch.read_text())["methods"]
    return {"methods": {name: row | {"runs": len(row["runs"])} for name, row in methods.items()}}


def _measured(plan: Plan, setting: Setting) -> Section:
    began = time.monotonic()
    plan.prepare()
    results = harness.in_fresh_process(_run_suite, plan.words, setting.folder / "answers.json")
    return {**results, "seconds": round(time.monotonic() - began)}


def _as_shown(plan: Plan, setting: Setting) -> str:
    """The plan's command line, with no path of this machine."""
    names = {video: Path(video).name for video in setting.videos}
    words = (names.get(word) or word.replace(str(setting.folder), "FOLDER") for word in plan.words)
    return "parallelvlm bench " + " ".join(words)


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.sections:
        check_choice("each of --sections", name, list(SECTIONS))
    if arguments.docs and not (arguments.docs / pages.PAGE).is_file():
        raise OptionError(f"{arguments.docs} has no {pages.PAGE}; give the checkout's docs folder as --docs")
    (folder := arguments.folder.absolute()).mkdir(parents=True, exist_ok=True)
    path, about = folder / "figures.json", {"commit": source_commit(), **machine.describe(torch.device("cpu"))}
    stored = read_record(path, FORMAT_VERSION, "delete it, and measure again")
    if stored and {name: stored.get(name) for name in about} != about:
        raise OptionError(f"{path} is from other code or another machine; give a new folder")
    sections: dict[str, Section] = stored.get("sections", {})
    figures = {"format_version": FORMAT_VERSION, **about, "sections": sections}
    setting = Setting(arguments.videos, folder, arguments.model, sections)
    for name, planner in SECTIONS.items():
        if arguments.sections and name not in arguments.sections:
            continue
        plan = planner(setting)
        described = {"command": _as_shown(plan, setting), "skipped": plan.skipped}
        if {key: sections.get(name, {}).get(key) for key in described} != described:
            note(f"{name}: {described['command']}", *(f"{name}: leaving out {each}" for each in plan.skipped))
            sections[name] = described | (_measured(plan, setting) if plan.words else {})
            write_json(path, figures)
    print(*(f"## {name}\n\n{block}\n" for name, block in pages.blocks(figures).items()), sep="\n")
    if arguments.docs:
        pages.write(figures, arguments.docs)
