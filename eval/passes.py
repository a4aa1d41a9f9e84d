"""What a pass of 1 to 8 rows costs on the CPU, and with `--llama-cpp`, what it costs llama.cpp.

python -m parallelvlm.eval.passes [--llama-cpp]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from parallelvlm.eval import machine
from parallelvlm.eval.tables import table
from parallelvlm.models.loading import Checkpoint
from parallelvlm.options import DEFAULT_MODEL
from parallelvlm.runtime.prompt import text_positions
from parallelvlm.runtime.stack import TextStack

ROWS = (1, 2, 3, 4, 6, 8)
Pass = Callable[[list[int]], Tensor]  # logits for these tokens after the context, which it leaves as it was


def our_pass(stack: TextStack, context: list[int]) -> Pass:
    cache = stack.new_cache(len(context) + max(ROWS))
    stack.extend(context, 0, cache)

    def run(tokens: list[int]) -> Tensor:
        cache.length = len(context)
        return stack.step(tokens, text_positions(len(context), len(tokens)), [cache.segment(len(tokens))])

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=353, help="tokens in the cache (default: those of 4 frames)")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--llama-cpp", action="store_true", help="needs the extra `llama-cpp`, built for this machine")
    arguments = parser.parse_args()
    cpu = torch.device("cpu")
    model = Checkpoint.open(arguments.model).load(cpu, torch.float32)
    text = model.tokenizer.encode("A red ball bounces across the grass towards a tree. " * arguments.context)
    context, tokens = text[: arguments.context], text[arguments.context :]

    engines = {f"parallelvlm, {model.stack.backend}": our_pass(model.stack, context)}
    with ExitStack() as cleanup:
        if arguments.llama_cpp:
            from parallelvlm.eval import llamacpp

            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            for kind in ("F16", "Q8_0"):
                llamacpp.write_gguf(arguments.model, folder / kind, kind)
                for flash in (False, True):
                    name = f"llama.cpp, {kind}" + ", flash attention" * flash
                    engines[name] = cleanup.enter_context(llamacpp.their_pass(folder / kind, context, flash))
        bandwidth, rates = machine.Bandwidth(cpu), []
        seconds: dict[tuple[str, int], list[float]] = {(name, rows): [] for rows in ROWS for name in engines}
        for _ in range(arguments.repeats + 1):
            rates.append(bandwidth())
            for (name, rows), readings in seconds.items():
                began = time.perf_counter()
                engines[name](tokens[:rows])
                readings.append(time.perf_counter() - began)
        logits = [run(tokens[: max(ROWS)]) for run in engines.values()]

    millis = {key: median(readings[1:]) * 1e3 for key, readings in seconds.items()}  # the first round warms up
    lines = (
        [name, *(f"{millis[name, rows]:.1f}" for rows in ROWS), f"{(own - logits[0]).abs().max():.3f}"]
        for name, own in zip(engines, logits, strict=True)
    )
    print(table(["ms, by rows", *map(str, ROWS), "largest logit difference"], lines))
    print(f"\nMemory floor: {model.stack.nbytes / median(rates) * 1e3:.1f} ms. {machine.describe(cpu)}")


if __name__ == "__main__":
    main()
