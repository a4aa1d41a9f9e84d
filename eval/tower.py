"""Our vision tower's layers beside OpenVINO's, and our 8-bit product beside oneDNN's.

python -m parallelvlm.eval.tower [--openvino]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from parallelvlm.console.terminal import quiet_loading
from parallelvlm.eval import machine
from parallelvlm.eval.tables import machine_line, table
from parallelvlm.kernels.cpu import PackedMatrix
from parallelvlm.kernels.cpu.int8 import Int8Backend, Int8Matrix
from parallelvlm.options import DEFAULT_MODEL, PRECISIONS
from parallelvlm.runtime.backends import packer_for
from parallelvlm.vision.tower import Tower

CPU = torch.device("cpu")
REPEATS = 7
Contenders = dict[str, Callable[[], Tensor]]


class Layers(nn.Module):
    def __init__(self, base_model: Any) -> None:
        super().__init__()
        self.layers = base_model.vision_model.encoder.layers

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, None)
        return hidden


def openvino_layers(layers: Layers, hidden: Tensor) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """In each type that needs no calibration data and that this CPU has instructions for."""
    import openvino

    core, model = openvino.Core(), openvino.convert_model(layers, example_input=hidden, input=[hidden.shape])
    native = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for name, kind in {"FP32": "f32", "BF16": "bf16", "FP16": "f16"}.items():
        if name in native:
            options = {"INFERENCE_PRECISION_HINT": kind, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
            compiled = core.compile_model(model, "CPU", options | {"PERFORMANCE_HINT": "LATENCY"})
            yield f"OpenVINO {openvino.__version__.partition('-')[0]}, {kind}", partial(_infer, compiled, hidden)


def _infer(compiled: Any, hidden: Tensor) -> Tensor:
    return torch.from_numpy(compiled(hidden.numpy())[0])


def products(backend: Int8Backend, x: Tensor, weight: Tensor) -> Contenders:
    """Ours includes rotating and rounding the inputs. oneDNN is handed them rounded, and is not charged for that."""
    onednn, scales = torch.ops.onednn, weight.abs().amax(1) / 127
    packed = onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), list(x.shape))
    step = float(x.abs().max()) / 127
    rounded, zeros = (x / step + 128).round().to(torch.uint8), torch.zeros(len(weight), dtype=torch.long)
    arguments: tuple[Any, ...] = (
        rounded,
        step,
        128,
        packed,
        scales,
        zeros,
        None,
        1.0,
        0,
        torch.float32,
        "none",
        [],
        "",
    )
    return {
        "PyTorch, float32": partial(nn.functional.linear, x, weight),
        "exact": partial(PackedMatrix(backend.exact, [weight], [None]), x),
        f"fast, {backend.build}": partial(Int8Matrix(backend, [weight], [None]), x),
        "oneDNN, 8 bits": partial(onednn.qlinear_pointwise, *arguments),
    }


def compare(title: str, contenders: Contenders) -> str:
    """They take turns. The first is the reference for the others' errors."""
    outputs = {name: run() for name, run in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(REPEATS):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    wanted = next(iter(outputs.values()))
    errors = {name: float((output - wanted).norm() / wanted.norm()) for name, output in outputs.items()}
    return table(
        [title, "ms", "error"],
        ([name, f"{median(own) * 1e3:.1f}", f"{errors[name]:.2%}"] for name, own in seconds.items()),
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a SmolVLM2 checkpoint")
    parser.add_argument("--openvino", action="store_true", help="needs the extra of that name")
    arguments = parser.parse_args()
    quiet_loading()
    model: Any = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    packers = {precision: packer_for(model, CPU, torch.float32, False, precision) for precision in PRECISIONS}
    if model.config.model_type != "smolvlm" or not (packers["fast"] and packers["fast"].int8):
        parser.error("it needs a SmolVLM2 model and the 8-bit kernels")

    torch.manual_seed(0)
    side, tower = model.config.vision_config.image_size, model.base_model.vision_model
    patches = torch.ones(1, side // tower.patch_size, side // tower.patch_size, dtype=torch.bool)
    hidden = tower.embeddings(torch.rand(1, 3, side, side) * 2 - 1, patches).contiguous()
    layers: Contenders = {"stock, float32": partial(Layers(model.base_model), hidden)}
    layers |= {name: partial(Layers(Tower(model, packer).model), hidden) for name, packer in packers.items()}
    layers |= dict(openvino_layers(Layers(model.base_model), hidden)) if arguments.openvino else {}
    print(compare("the tower's layers, one frame of noise", layers), end="\n\n")

    x, weight = torch.randn_like(hidden[0]), tower.encoder.layers[0].mlp.fc1.weight.data
    print(compare(f"a product, {len(x)} x {x.shape[1]} x {len(weight)}", products(packers["fast"].int8, x, weight)))
    print(machine_line(machine.describe(CPU)))


if __name__ == "__main__":
    main()
