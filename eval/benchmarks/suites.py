"""Each suite's summary and arguments. This module imports nothing slow, so that `--help` is quick.

To add a suite, write a function here, list it in SUITES, and put `run(arguments)` in a module of the function's name.
"""

from argparse import ArgumentParser
from pathlib import Path

from parallelvlm.console import arguments as shared
from parallelvlm.eval.benchmarks.shapes import MODELS, SHAPES
from parallelvlm.eval.method_names import DRAFTING, FAST, METHODS, PEERS, STOCK, list_of
from parallelvlm.options import DEFAULT_MODEL, QUESTION

DEFAULT_METHODS = (*STOCK, *DRAFTING, "auto" + FAST)
SERVING_METHODS = ("transformers", "exact", "fast", "engine-exact", "engine-fast")
SEARCH_PARTS = ("indexing", "hits", "batch", "questions", "scale")
GGUF_KINDS = ("F16", "Q8_0", "Q4_0", "Q4_1", "Q4_K_M")
LIVE_PARTS = ("first-token", "throughput", "still", "repeats")
PRUNING_METHODS = "self:uv:0.1,quantized:even:1,quantized:even:0.1,quantized:uv:0.1,quantized:attention:0.1"
DEFAULT = "(default: %(default)s)"


def _add_count(parser: ArgumentParser, flag: str, default: int, meaning: str = "") -> None:
    parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} {DEFAULT}".lstrip())


def _add_methods(parser: ArgumentParser, default: str | None, choices: tuple[str, ...] = METHODS) -> None:
    meaning = f"the first is the baseline (default: {default or ','.join(DEFAULT_METHODS)})"
    parser.add_argument("--methods", default=default, metavar="A,B", help=meaning)
    parser.set_defaults(method_choices=choices)


def _add_videos(parser: ArgumentParser, num_frames: int, max_new_tokens: int) -> None:
    parser.add_argument("videos", nargs="*", metavar="VIDEO", help="(default: a small rendered sample)")
    _add_count(parser, "--num-frames", num_frames)
    _add_count(parser, "--max-new-tokens", max_new_tokens)


def _add_model_name(parser: ArgumentParser) -> None:
    """Adds only --model, for a suite that decides for itself how the model is loaded."""
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"hub id or folder {DEFAULT}")


def answers(parser: ArgumentParser) -> None:
    """Whole answers by stock transformers and by each drafter, on the same inputs."""
    _add_videos(parser, num_frames=4, max_new_tokens=128)
    _add_methods(parser, None, (*METHODS, *PEERS))
    _add_count(parser, "--repeats", 1, "rounds for each video")
    add = parser.add_argument
    add("--question", default=QUESTION, help='(default: "%(default)s")')
    add("--no-memory", action="store_true", help="skip peak memory, which takes a fresh process for each method")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the report as JSON; with no FILE, to stdout")
    add("--timeline", metavar="FILE", help="write each method's last run as a trace for ui.perfetto.dev")
    add("--synthetic", choices=SHAPES, help="time random weights of this shape instead: no download, and no video")
    shared.add_model_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser, drafter=False)


def acceptance(parser: ArgumentParser) -> None:
    """Acceptance length and decode speed by kind of answer, on questions that no drafter is trained on."""
    _add_videos(parser, num_frames=4, max_new_tokens=128)
    _add_methods(parser, "none,auto", DRAFTING)
    shared.add_model_options(parser)
    shared.add_draft_options(parser, drafter=False)


def batching(parser: ArgumentParser) -> None:
    """Tokens a second by the number of requests at once, and the longest pause while a video is encoded."""
    _add_videos(parser, num_frames=8, max_new_tokens=64)
    _add_count(parser, "--repeats", 3)
    parser.add_argument("--batch-sizes", type=list_of(int), default="1,2,4,8,16,32", metavar="M,N", help=DEFAULT)
    parser.add_argument("--llama-cpp", action="store_true", help="add llama.cpp; needs the extra of that name")
    shared.add_model_options(parser)
    shared.add_draft_options(parser, drafter=False)


def serving(parser: ArgumentParser) -> None:
    """Throughput and latency over HTTP on fresh videos, beside `transformers serve`."""
    _add_videos(parser, num_frames=4, max_new_tokens=64)
    _add_methods(parser, ",".join(SERVING_METHODS), SERVING_METHODS)
    _add_count(parser, "--requests", 8, "rounded up to a multiple of the clients")
    parser.add_argument("--clients", type=list_of(int), default="1,4,16", metavar="M,N", help=DEFAULT)
    parser.add_argument("--stock-dtype", default="float32", help=f"give bfloat16 where that is faster {DEFAULT}")
    _add_model_name(parser)


def fidelity(parser: ArgumentParser) -> None:
    """How far each lossy option moves the output from float32's on a CPU, and how much faster it is."""
    _add_videos(parser, num_frames=8, max_new_tokens=128)
    peers = f"stock-bf16, llama.cpp:KIND for {', '.join(GGUF_KINDS)}"
    meaning = f"each is {peers}, or any of fast, int8, int4, skip-static and prune=RATE joined by + {DEFAULT}"
    parser.add_argument("--variants", default="stock-bf16,fast", metavar="A,B", help=meaning)
    _add_model_name(parser)


def pruning(parser: ArgumentParser) -> None:
    """How often a small drafter picks the target's next token, by selector and keep ratio."""
    _add_videos(parser, num_frames=8, max_new_tokens=128)
    parser.add_argument("--draft-model", metavar="MODEL", help="(default: the model's known small drafter)")
    shared.add_model_options(parser)


def long_context(parser: ArgumentParser) -> None:
    """A step after thousands of tokens beside the memory floor, and the drafters that prune, by selector."""
    _add_videos(parser, num_frames=64, max_new_tokens=128)
    meaning = f"beside none; each is DRAFTER or DRAFTER:SELECTOR:KEEP_RATIO {DEFAULT}"
    parser.add_argument("--drafters", type=list_of(str), default=PRUNING_METHODS, metavar="A,B", help=meaning)
    shared.add_model_options(parser)


def checkpoints(parser: ArgumentParser) -> None:
    """The speed and the tokens of a model that compressed-tensors has quantised, in three schemes."""
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the quantised checkpoints are written")
    _add_videos(parser, num_frames=4, max_new_tokens=64)
    _add_model_name(parser)


def peak(parser: ArgumentParser) -> None:
    """This CPU's peak for 8-bit products, and the share of it that the kernels and oneDNN reach."""
    parser.add_argument("videos", nargs="*", metavar="VIDEO", help="(default: a small rendered sample)")
    _add_count(parser, "--num-frames", 8)
    _add_count(parser, "--repeats", 3)
    _add_model_name(parser)


def locating(parser: ArgumentParser) -> None:
    """The error and speed of boxes and paths on rendered scenes, with and without a shape head."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--draft-model", metavar="HEAD", help="the shape head to measure")
    add("--render", type=Path, metavar="MANIFEST", help="only write scenes for `parallelvlm train --shapes`")
    parser.add_argument("--scenes", type=int, metavar="N", help="(default: 12 to measure, 500 to render)")
    shared.add_model_options(parser)


def real_sizes(parser: ArgumentParser) -> None:
    """Load time, speed and memory on a CPU at the sizes of real models, with random weights."""
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where checkpoints are written and kept: 10 GB")
    meaning = f"of {', '.join(MODELS)} {DEFAULT}"
    parser.add_argument("--shapes", default="llava-onevision-0.5b,qwen2.5-vl-3b", metavar="A,B", help=meaning)
    _add_methods(parser, "stock,stock-bf16,none,none-fast")
    _add_count(parser, "--visual-tokens", 392)
    _add_count(parser, "--max-new-tokens", 17)
    meaning = "add `none` with these weights, such as int8,int4"
    parser.add_argument("--rounded", type=list_of(str), default=[], metavar="A,B", help=meaning)
    meaning = "add llama.cpp for dense Qwen3.5, and its decode steps beside --rounded; needs that extra"
    parser.add_argument("--llama-cpp", action="store_true", help=meaning)


def search(parser: ArgumentParser) -> None:
    """An index of a long video: its hits, its cost beside `batch --window`, and a search of a million frames."""
    add = parser.add_argument
    add("video", type=Path, metavar="VIDEO")
    add(
        "labels",
        type=Path,
        nargs="?",
        metavar="LABELS",
        help="a JSON file of queries and questions, with their right answers",
    )
    add("--parts", type=list_of(str), default=",".join(SEARCH_PARTS), metavar="A,B", help=DEFAULT)
    add("--sizes", type=list_of(int), default="10000,1000000", metavar="M,N", help=f"frames, for scale {DEFAULT}")
    add("--index", type=Path, metavar="FOLDER", help="keep the index here, for a later run of other parts")
    add("--frame-model", metavar="MODEL", help="the index's SigLIP")
    shared.add_model_options(parser)


def lecture(parser: ArgumentParser) -> None:
    """The defaults of `ask` beside the model's own frames, on a rendered lecture of 20 minutes."""
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the lecture and its subtitles are kept")
    parser.add_argument("--sound", metavar="FILE", help="a recording of those subtitles, to ask without them too")
    _add_count(parser, "--max-new-tokens", 32)
    shared.add_model_options(parser)


def live(parser: ArgumentParser) -> None:
    """A ready window beside a cold call, the frames a second that are watched, and the cost of a still scene."""
    add = parser.add_argument
    add("videos", nargs="*", metavar="VIDEO", help="(default: a small rendered sample)")
    _add_count(parser, "--max-new-tokens", 64)
    add("--parts", type=list_of(str), default=",".join(LIVE_PARTS), metavar="A,B", help=DEFAULT)
    add("--llama-cpp", action="store_true", help="add llama.cpp for SmolVLM2; needs the extra of that name")
    parser.set_defaults(num_frames=12)  # of each video, which are then taken to be a second apart
    _add_model_name(parser)


def standing(parser: ArgumentParser) -> None:
    """The misses and false alarms of standing questions, by their wording and threshold."""
    parser.add_argument("labels", type=Path, metavar="LABELS", help="a JSON file of windows, with their right answers")
    shared.add_model_options(parser)


def commands(parser: ArgumentParser) -> None:
    """The first token of `ask` as a whole command, by itself and through a server."""
    parser.add_argument("videos", nargs="+", metavar="VIDEO")
    _add_count(parser, "--max-new-tokens", 128)
    _add_model_name(parser)


def published(parser: ArgumentParser) -> None:
    """All the figures of docs/benchmarks.md, in about 90 minutes on two cores. It goes on after a stop."""
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="where the figures and a model with random weights are kept: 4 GB")
    add("videos", nargs="+", metavar="VIDEO")
    add("--docs", type=Path, metavar="DIR", help="write the tables and the plot into this docs folder and its README")
    add("--sections", type=list_of(str), default=[], metavar="A,B", help="measure only these")
    _add_model_name(parser)


SUITES = {
    declare.__name__.replace("_", "-"): declare
    for declare in (
        *(answers, acceptance, batching, serving, fidelity, pruning, locating, real_sizes),
        *(long_context, checkpoints, peak, search, lecture, live, standing, commands, published),
    )
}
