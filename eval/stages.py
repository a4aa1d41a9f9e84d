"""Where an answer's time goes on a CPU, for stock transformers and for each precision, as a table and a plot.

python -m parallelvlm.eval.stages VIDEO... --plot FILE
"""

import argparse
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from parallelvlm import VideoSpecDecoder, load_video
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.eval import machine
from parallelvlm.eval.methods import Inputs, Lineup, run_stock
from parallelvlm.eval.tables import machine_line, table
from parallelvlm.options import DEFAULT_MODEL, QUESTION

STAGES = {"vision tower": "#6366f1", "prefill": "#f59e0b", "decode": "#10b981"}
Seconds = tuple[float, float, float]  # in each of the stages


def time_stock(model: Any, inputs: Inputs, tokens: int) -> Seconds:
    """The tower is done when the language model is first entered."""
    entered: list[float] = []
    began = time.perf_counter()
    with model.get_decoder().register_forward_pre_hook(lambda *_: entered.append(time.perf_counter())):
        run = run_stock(model, inputs, tokens, min_new_tokens=tokens)
    vision = entered[0] - began
    return vision, run.first_token_seconds - vision, run.decode_seconds


def time_ours(decoder: VideoSpecDecoder, inputs: Inputs, tokens: int) -> Seconds:
    stats = decoder.generate_from_inputs(inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False).stats
    return stats.vision_seconds, stats.first_token_seconds - stats.vision_seconds, stats.decode_seconds


def plot(means: Mapping[str, list[float]], path: str) -> None:
    figure = Figure((7, 2.2), layout="constrained")
    axes, starts = figure.subplots(), np.zeros(len(means))
    for (stage, colour), seconds in zip(STAGES.items(), np.transpose(list(means.values())), strict=True):
        bars = axes.barh(list(means), seconds, left=starts, color=colour, label=stage)
        starts += seconds
    axes.bar_label(bars, [f"{total:.1f} s" for total in starts], padding=4)
    axes.invert_yaxis()
    axes.set(xlabel="seconds", xlim=(0, 1.1 * starts.max()))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--plot", required=True, metavar="FILE")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--num-frames", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    quiet_loading()
    lineup = Lineup(arguments.model, None, "cpu", "auto", None, {})
    methods = {
        "transformers": partial(time_stock, lineup.stock),
        "exact": partial(time_ours, lineup.drafting("auto")),
        "fast": partial(time_ours, lineup.drafting("auto-fast")),
    }
    warm_up = lineup.inputs(load_video(arguments.videos[0], 1), QUESTION)
    for method in methods.values():
        method(warm_up, 8)
    turns = []
    for path in arguments.videos:
        note(path)
        inputs = lineup.inputs(load_video(path, arguments.num_frames), QUESTION)
        turns.append([method(inputs, arguments.tokens) for method in methods.values()])
    means = dict(zip(methods, np.mean(turns, 0).tolist(), strict=True))
    rows = [[name, *(f"{each:.1f}" for each in seconds)] for name, seconds in means.items()]
    print(table(["method", *(f"{stage}, s" for stage in STAGES)], rows))
    print(f"\n{machine_line(machine.describe(torch.device('cpu')))}")
    plot(means, arguments.plot)


if __name__ == "__main__":
    main()
