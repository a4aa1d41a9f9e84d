"""Which wording of a standing question, and which threshold, tell yes from no on labelled windows."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parallelvlm import Video, load_video
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.live.window import WORDING
from parallelvlm.system.storage import read_json, reading

WORDINGS = (WORDING, "{}", "{} Answer yes or no.")
CHOICES = (("Yes", "No"), ("yes", "no"))
THRESHOLDS = (0.4, 0.5, 0.6, 0.7)
REPAIR = "see docs/formats.md for its form"


class Label(NamedTuple):
    video: str  # from the labels' folder
    start: float
    frames: int  # a second apart
    yes: list[str]  # the questions to which that is the answer
    no: list[str]


def read_labels(path: Path) -> list[Label]:
    labels = read_json(path, REPAIR)
    with reading(path, REPAIR):
        windows = [Label(**each) for each in labels["windows"]]
        if not (any(label.yes for label in windows) and any(label.no for label in windows)):
            raise ValueError("it needs questions with each answer")
        return windows


def run(arguments: argparse.Namespace) -> Report:
    labels = read_labels(arguments.labels)
    decoder = shared.load_decoder(arguments, shared.open_checkpoint(arguments))
    scores: dict[tuple[str, str], dict[bool, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, label in enumerate(labels, 1):
        note(f"window {number} of {len(labels)}")
        stretch = load_video(
            arguments.labels.parent / label.video, fps=1, start=label.start, end=label.start + label.frames
        )
        video, questions = Video(stretch.frames[: label.frames]), label.yes + label.no
        for wording in WORDINGS:
            for choices in CHOICES:
                asked = [wording.format(question) for question in questions]
                answers = decoder.generate(video, asked, choices=choices, max_new_tokens=1)
                for question, answer in zip(questions, answers, strict=True):
                    assert answer.probabilities
                    scores[wording, choices[0]][question in label.yes].append(answer.probabilities[choices[0]])
    rows = []
    for (wording, word), own in scores.items():
        yes, no = np.array(own[True]), np.array(own[False])
        errors = [f"{(yes < threshold).sum()}, {(no >= threshold).sum()}" for threshold in THRESHOLDS]
        rows.append([repr(wording.format("Q?")), word, f"{(yes[:, None] > no).mean():.3f}", *errors])
    footer = f"Under each threshold: the misses of {len(yes)}, and the false alarms of {len(no)}."
    return Report(decoder.device, [Table.of(["wording", "choice", "AUC", *map(str, THRESHOLDS)], rows), footer])
