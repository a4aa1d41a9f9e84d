"""The runs behind the published figures. Their sizes keep them all within 90 minutes on two cores."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from parallelvlm import load_video
from parallelvlm.console.waiting import flops_a_second
from parallelvlm.eval.benchmarks.harness import has_llama_cpp
from parallelvlm.eval.method_names import PEERS, STOCK_WAYS
from parallelvlm.options import DEFAULT_MODEL
from parallelvlm.system.storage import replacing
from parallelvlm.video.render import write_clip

CPU = torch.device("cpu")
SLOW_BFLOAT16 = 2  # if its products take this many times float32's, no answer about a video is faster in it
JOINED_SECONDS, JOINED_RATE, JOINED_SIZE = 600, 2, (640, 360)
NO_LLAMA_CPP = "llama.cpp, which is not installed"


class Setting(NamedTuple):
    videos: Sequence[str]
    folder: Path
    model: str
    done: Mapping[str, Mapping[str, Any]]  # the sections so far

    @property
    def model_flag(self) -> list[str]:
        return [] if self.model == DEFAULT_MODEL else ["--model", self.model]

    def fastest(self, names: Collection[str]) -> list[str]:
        """The one of these methods that took the least time in the section "peers", if any of them ran."""
        methods = self.done.get("peers", {}).get("methods", {})
        return sorted(methods.keys() & names, key=lambda name: methods[name]["total_seconds"])[:1]


class Plan(NamedTuple):
    words: list[str]  # after `parallelvlm bench`; none if the section cannot run
    skipped: list[str]
    prepare: Callable[[], object] = bool


def _with_llama_cpp(*words: str) -> Plan:
    return Plan([*words, "--llama-cpp"], []) if has_llama_cpp() else Plan(list(words), [NO_LLAMA_CPP])


def _answers(setting: Setting, videos: int | None, frames: int, methods: Sequence[str], skipped: list[str]) -> Plan:
    sizes = ["--num-frames", str(frames), "--methods", ",".join(dict.fromkeys(methods))]
    return Plan(["answers", *setting.videos[:videos], *sizes, *setting.model_flag], skipped)


def _is_bfloat16_slow() -> bool:
    return flops_a_second(CPU, torch.float32) > SLOW_BFLOAT16 * flops_a_second(CPU, torch.bfloat16)


def peers(setting: Setting) -> Plan:
    """Every way to run transformers and llama.cpp. The later sections take the fastest of each."""
    is_slow = _is_bfloat16_slow()
    ways = [name for name in STOCK_WAYS if not (is_slow and "bf16" in name)]
    ways = [name for name in ways if setting.model == DEFAULT_MODEL or "assistant" not in name]
    skipped = ["bfloat16, whose products are slower than float32's on this CPU"] * is_slow
    if not has_llama_cpp():
        return _answers(setting, 1, 8, ways, [*skipped, NO_LLAMA_CPP])
    return _answers(setting, 1, 8, [*ways, *PEERS], skipped)


def _whole_answers(setting: Setting, videos: int | None, frames: int) -> Plan:
    """Plain `stock` always runs, since its tokens are the reference."""
    peer = setting.fastest(PEERS)
    methods = ["stock", *setting.fastest(STOCK_WAYS), *peer, "auto", "auto-fast"]
    return _answers(setting, videos, frames, methods, [] if peer else [NO_LLAMA_CPP])


def drafters(setting: Setting) -> Plan:
    default_only = ["small", "block"] * (setting.model == DEFAULT_MODEL)
    return _answers(setting, 3, 4, ["none", "lookup", "self", "quantized", *default_only], [])


def qwen(setting: Setting) -> Plan:
    methods = "stock,none,none-fast" if _is_bfloat16_slow() else "stock,stock-bf16,none,none-fast"
    sizes = ["--shapes", "qwen3.5-0.8b", "--visual-tokens", "2000", "--max-new-tokens", "33"]
    return _with_llama_cpp("real-sizes", str(setting.folder), *sizes, "--methods", methods)


def fidelity(setting: Setting) -> Plan:
    peer = ",llama.cpp:Q8_0,llama.cpp:Q4_0" * has_llama_cpp()
    variants = ["--num-frames", "4", "--variants", f"stock-bf16,fast,int8,int4,prune=0.5{peer}"]
    return Plan(["fidelity", *setting.videos[:3], *variants, *setting.model_flag], [] if peer else [NO_LLAMA_CPP])


def batching(setting: Setting) -> Plan:
    return _with_llama_cpp(
        "batching", setting.videos[0], "--batch-sizes", "1,8,32", "--repeats", "2", *setting.model_flag
    )


def serving(setting: Setting) -> Plan:
    has_peer = bool(find_spec("torchcodec"))
    methods = ["--methods", "transformers," * has_peer + "exact,fast"]
    methods += ["--stock-dtype", "bfloat16"] if "bf16" in "".join(setting.fastest(STOCK_WAYS)) else []
    words = ["serving", *setting.videos, "--requests", "4", "--clients", "1,4", *methods, *setting.model_flag]
    return Plan(words, [] if has_peer else ["`transformers serve`, which needs torchcodec"])


def commands(setting: Setting) -> Plan:
    return Plan(["commands", setting.videos[-1], *setting.model_flag], [])


def _join(videos: Sequence[str], path: Path) -> None:
    if not path.exists():
        clips = [load_video(video, fps=JOINED_RATE, end=JOINED_SECONDS, max_pixels=640 * 360) for video in videos]
        pictures = [Image.fromarray(frame).resize(JOINED_SIZE) for clip in clips for frame in clip.frames]
        with replacing(path) as partial_file, partial_file.open("wb") as file:
            write_clip(file, islice(cycle(pictures), JOINED_SECONDS * JOINED_RATE), JOINED_RATE, "libx264")


def search(setting: Setting) -> Plan:
    if not find_spec("lancedb"):
        return Plan([], ["search, which needs the extra `index`"])
    joined = setting.folder / "joined.mp4"
    words = ["search", str(joined), "--parts", "indexing,hits,batch", "--precision", "fast", *setting.model_flag]
    return Plan(words, [], partial(_join, setting.videos, joined))


def live(setting: Setting) -> Plan:
    return _with_llama_cpp("live", *setting.videos[:2], "--parts", "first-token,throughput,still", *setting.model_flag)


SECTIONS: dict[str, Callable[[Setting], Plan]] = {
    "peers": peers,
    "8-frames": partial(_whole_answers, videos=None, frames=8),
    "64-frames": partial(_whole_answers, videos=1, frames=64),
    **{each.__name__: each for each in (commands, serving, drafters, qwen, fidelity, batching, search, live)},
}
