"""Load time, speed and memory on a CPU at the sizes of real models, with random weights."""

import argparse
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from parallelvlm.console.terminal import note
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness, steps
from parallelvlm.eval.benchmarks.random_models import (
    random_model,
    random_mtp,
    random_processor,
    random_question,
    random_video,
)
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.benchmarks.shapes import MODELS
from parallelvlm.eval.method_names import method_names
from parallelvlm.eval.methods import Inputs, TimedAnswer
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models.loading import Checkpoint
from parallelvlm.options import WEIGHT_BITS, WeightOptions, check_choice
from parallelvlm.system.storage import replacing

CPU = torch.device("cpu")
QUESTION_TOKENS = 12
HEADER = ("model", "method", "load, s", "first token, s", "tokens/s", "total, s", "peak GB", "weights GB")
STEPS_HEADER = ("model", "in turns", "ms", "in plain steps")
STOCK_TYPES = {"stock": torch.float32, "stock-bf16": torch.bfloat16}
GGUF_FILES = ("model.gguf", "tower.gguf")
PEER_KINDS = {"int8": "Q8_0", "int4": "Q4_K_M"}


def save_checkpoint(shape: str, folder: Path) -> None:
    """The weights are in bfloat16. The processor is saved last, so a folder that has one is whole."""
    torch.manual_seed(0)
    model = random_model(MODELS[shape], CPU, torch.bfloat16)
    is_dense = not MODELS[shape].text.experts  # splitting the experts to save them would hold them twice
    model.save_pretrained(folder, state_dict=model.state_dict() | random_mtp(model), save_original_format=is_dense)
    random_processor(MODELS[shape]).save_pretrained(folder)


def save_gguf(folder: Path) -> None:
    from parallelvlm.eval.benchmarks import gguf_files

    model = Checkpoint.open(folder).load_stock(torch.bfloat16)
    if model.config.model_type == "qwen3_5":
        gguf_files.write_tower(model, folder / GGUF_FILES[1])
    with replacing(folder / GGUF_FILES[0]) as partial_file:  # last, so that a folder that has it is whole
        gguf_files.write_language_model(model, partial_file)


def gguf_peers(folder: Path, kinds: Sequence[str], methods: Mapping[str, bool]) -> dict[str, tuple[Path, bool]]:
    """For each kind of file and each way to run it: the file, and whether with flash attention."""
    from parallelvlm.eval.benchmarks.llamacpp import quantize

    if not (source := folder / GGUF_FILES[0]).exists():
        harness.in_fresh_process(save_gguf, folder)
    files = {kind: source if kind == "F16" else quantize(source, kind) for kind in kinds}
    return {name.replace("F16", kind): (files[kind], flash) for kind in kinds for name, flash in methods.items()}


def _inputs(shape: str, pool: ModelPool, visual_tokens: int) -> Inputs:
    return pool.inputs(random_video(MODELS[shape], visual_tokens), random_question(QUESTION_TOKENS))


def _figures(folder: Path, load_seconds: float, answer: TimedAnswer) -> list[str]:
    times = (load_seconds, answer.first_token_seconds, answer.decoded / answer.decode_seconds, answer.total_seconds)
    sizes = (machine.peak_memory(CPU) or 0, sum(file.stat().st_size for file in folder.glob("*.safetensors")))
    return [*(f"{figure:.1f}" for figure in times), *(f"{size / 1e9:.2f}" for size in sizes)]


def measure(
    shape: str, folder: Path, name: str, visual_tokens: int, new_tokens: int, weights: str | None = None
) -> list[str]:
    """The load time is of the weights alone, since the processor is opened before."""
    pool = ModelPool(str(folder), CPU, weights=WeightOptions(weights=weights))
    inputs = _inputs(shape, pool, visual_tokens)
    began = time.perf_counter()
    method = pool.method(name)
    load_seconds = time.perf_counter() - began
    return _figures(folder, load_seconds, method(inputs, new_tokens))


def measure_llama_cpp(
    shape: str, folder: Path, flash_attention: bool, visual_tokens: int, new_tokens: int
) -> list[str]:
    """Its peak is left out, since this process holds PyTorch too."""
    from parallelvlm.eval.benchmarks.llamacpp import VideoModel

    prompt_tokens = _inputs(shape, ModelPool(str(folder), CPU), visual_tokens)["input_ids"].shape[1]
    language_model, tower = (folder / name for name in GGUF_FILES)
    with ExitStack() as cleanup:
        began = time.perf_counter()
        model = VideoModel(language_model, tower, prompt_tokens + new_tokens, flash_attention, cleanup)
        load_seconds = time.perf_counter() - began
        answer = model.answer(random_video(MODELS[shape], visual_tokens), prompt_tokens, new_tokens)
    return [*_figures(folder, load_seconds, answer)[:-2], "", ""]


def run(arguments: argparse.Namespace) -> Report:
    shapes = arguments.shapes.split(",")
    for shape in shapes:
        check_choice("each of --shapes", shape, tuple(MODELS))
    for weights in arguments.rounded:
        check_choice("each of --rounded", weights, tuple(WEIGHT_BITS))
    llama_cpp = harness.llama_cpp_methods(arguments)
    lengths = (arguments.visual_tokens, arguments.max_new_tokens)
    rows, costs = [], []
    for shape in shapes:
        folder = arguments.folder / shape
        if not (folder / "processor_config.json").exists():
            harness.in_fresh_process(save_checkpoint, shape, folder)
        runs = {name: partial(measure, shape, folder, name) for name in method_names(arguments.methods)}
        stock = {name: dtype for name, dtype in STOCK_TYPES.items() if name in runs}
        runs |= {f"none, {each}": partial(measure, shape, folder, "none", weights=each) for each in arguments.rounded}
        kinds = [PEER_KINDS[each] for each in arguments.rounded]
        if MODELS[shape].model_type == "qwen3_5":
            kinds.append("F16")
            runs |= {name: partial(measure_llama_cpp, shape, folder, flash) for name, flash in llama_cpp.items()}
        peers = gguf_peers(folder, kinds, llama_cpp) if llama_cpp and kinds else {}
        for name, measured in runs.items():
            note(f"{shape}: {name}")
            rows.append([shape, name, *harness.in_fresh_process(measured, *lengths)])
        in_turns = partial(steps.measure, folder, arguments.visual_tokens, stock, arguments.rounded, peers)
        costs += [[shape, *row] for row in harness.in_fresh_process(in_turns)]
    return Report(CPU, [Table.of(HEADER, rows), Table.of(STEPS_HEADER, costs)])
