"""The processes of `accelerate launch`, or the only one."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

from parallelvlm.models.loading import choose_device

PATIENCE = timedelta(days=7)  # one process may finish its share of the videos hours before another


def start_processes(device_name: str) -> tuple[Any, torch.device]:
    """An `Accelerator`, and this process's device."""
    device = choose_device(device_name)
    on_cpu = device.type == "cpu"
    group = InitProcessGroupKwargs(timeout=PATIENCE)
    accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[group])
    return accelerator, accelerator.device if accelerator.num_processes > 1 and not on_cpu else device


@contextmanager
def main_first(processes: Any) -> Iterator[None]:
    """Unlike accelerate's, it lets the others go on after an error, which they then meet and report too."""
    if not processes.is_main_process:
        processes.wait_for_everyone()
    try:
        yield
    finally:
        if processes.is_main_process:
            processes.wait_for_everyone()
