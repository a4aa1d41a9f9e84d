"""The optimiser's loop. A step's data depends only on its number, so a resumed run is the unbroken one."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from parallelvlm.system.storage import read_tensors, reading, write_tensors

WARM_UP = 0.04
# Over the learning rate. A codebook's row is updated only when its token comes up, and the relay joins trained weights.
PACES = {"codebook": 5, "relay.": 5}
WEIGHT_DECAY = 0.1
SAVE_SECONDS = 60
CHECKS = 4  # on held-out data while training, after the one at the start
STATE_VERSION = 1

Losses = Callable[[int], Iterator[Tensor]]  # for a step: this process's losses, which add up to its mean


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


class Fit:
    """One stage of training, which keeps its state in the file `path`."""

    def __init__(self, network: nn.Module, accelerator: Any, learning_rate: float, steps: int, path: Path) -> None:
        self._parameters, self._accelerator, self._path = dict(network.named_parameters()), accelerator, path
        self.steps, self.step, self.is_main = steps, 0, accelerator.is_main_process
        groups = [
            {
                "params": [parameter],
                "peak": learning_rate * next((pace for part, pace in PACES.items() if part in name), 1),
                "weight_decay": WEIGHT_DECAY if parameter.ndim == 2 and "codebook" not in name else 0.0,
            }
            for name, parameter in self._parameters.items()
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        if path.exists():
            with reading(path, "delete it and run the same command again, which trains anew from the stored data"):
                self._load()

    def run(self, losses: Losses) -> Iterator[float]:
        """Yields each step's loss."""
        parameters: Sequence[Tensor] = list(self._parameters.values())
        saved = time.monotonic()
        while self.step < self.steps:
            warm = min(1.0, (self.step + 1) / (WARM_UP * self.steps))
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak"] * warm * (1 + math.cos(math.pi * self.step / self.steps)) / 2
            total = 0.0
            for loss in losses(self.step):
                loss.backward()
                total += loss.item()
            if self._accelerator.num_processes > 1:
                for parameter in parameters:
                    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = self._accelerator.reduce(gradient, "mean")
            nn.utils.clip_grad_norm_(parameters, 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.step += 1
            if self.step == self.steps or time.monotonic() - saved > SAVE_SECONDS:
                self.save()
                saved = time.monotonic()
            yield total

    def save(self) -> None:
        if self.is_main:
            tensors = {"step": torch.tensor(self.step)}
            for name, parameter in self._parameters.items():
                moments = self._optimizer.state.get(parameter, {})
                tensors |= {name: parameter.data} | {f"{name}/{kind}": value for kind, value in moments.items()}
            write_tensors(self._path, tensors, {"format_version": str(STATE_VERSION)}, checksum=True)

    def _load(self) -> None:
        tensors = read_tensors(self._path, STATE_VERSION)[0]
        self.step = int(tensors["step"])
        if not 0 <= self.step <= self.steps:
            raise ValueError(f"it is at step {self.step} of {self.steps}")
        for name, parameter in self._parameters.items():
            if name in tensors or not name.startswith("relay."):  # the relay may be asked for after this stage has run
                parameter.data.copy_(tensors[name])
            moments = {key.rpartition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")}
            self._optimizer.state[parameter] = {
                kind: value.to(parameter.device, copy=True) for kind, value in moments.items()
            }


def drive(
    fit: Fit, losses: Losses, label: str, check: Callable[[], str] | None = None, must_stop: Callable[[], bool] = bool
) -> None:
    """Runs a stage under a progress bar. `check` says how well it does on held-out data."""
    if fit.step == fit.steps:
        return
    checked_at = {fit.step, *(fit.steps * part // CHECKS for part in range(1, CHECKS + 1))}
    with tqdm(
        desc=label, total=fit.steps, initial=fit.step, unit="step", disable=not fit.is_main, mininterval=1
    ) as bar:
        for loss in chain([None], fit.run(losses)):
            if loss is not None:
                bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
                bar.update()
            if check and fit.is_main and fit.step in checked_at:
                bar.write(f"step {fit.step}: {check()}", file=sys.stderr)
            if loss is not None and fit.step < fit.steps and must_stop():
                fit.save()
                warnings.warn(
                    f"the time ran out at step {fit.step} of {fit.steps}; run the same command to go on", stacklevel=1
                )
                return
