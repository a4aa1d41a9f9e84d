"""Says why an NVIDIA card cannot be used. PyTorch would choose the CPU in silence, or fail at its first kernel."""

import os
import re
import sysconfig
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from parallelvlm.errors import first_line

PCI_DEVICES, DRIVER = Path("/sys/bus/pci/devices"), Path("/proc/driver/nvidia/version")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
BUILDS = "https://pytorch.org/get-started/locally/"


def default_device() -> torch.device:
    """The accelerator, or else the CPU. It warns if that leaves a card unused."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    has_unseen_card = device.type == "cpu" and _has_card() and not _cards_are_hidden()
    if problem := card_problem(torch.device("cuda") if has_unseen_card else device):
        warnings.warn(f"running on the CPU, because {problem}", RuntimeWarning, stacklevel=2)
        return torch.device("cpu")
    return device


def card_problem(device: torch.device) -> str | None:
    """What keeps PyTorch from this device, with its remedy. None if nothing does, or if it is no NVIDIA card."""
    if device.type != "cuda" or torch.version.hip:
        return None
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build from {BUILDS}"
    if not torch.cuda.is_available():
        return _driver_problem()
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        return f"the last card that PyTorch sees is cuda:{count - 1}"
    return _architecture_problem(device)


def _has_card() -> bool:
    def is_card(device: Path) -> bool:
        vendor, kind = ((device / name).read_text("ascii") for name in ("vendor", "class"))
        return vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS)

    with suppress(OSError):  # only Linux has this folder
        return any(map(is_card, PCI_DEVICES.iterdir()))
    return False


def _cards_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _driver_problem() -> str:
    if _cards_are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every card"
    if PCI_DEVICES.exists() and not DRIVER.exists():
        return "no NVIDIA driver is loaded; install one, and start a container with --gpus all"
    reason = "it finds no card"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = first_line(error).split(". ")[0]
    remedy = f"it needs a driver for CUDA {torch.version.cuda}, and a container needs --gpus all"
    return f"PyTorch cannot start CUDA ({reason}); {remedy}"


def _architecture_problem(device: torch.device) -> str | None:
    """Machine code (sm_86) runs on later cards of its major version, and PTX (compute_86) on every later card."""
    card = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    if not built or any(target <= card and (kind == "compute" or target[0] == card[0]) for kind, target in built):
        return None
    name = f"the {torch.cuda.get_device_name(device)} (compute capability {card[0]}.{card[1]})"
    build = f"PyTorch {torch.__version__}"
    if card < (oldest := min(target for _, target in built)):
        remedy = f"install a build for an older CUDA from {BUILDS}"
        return f"{name} is too old for {build}, which needs {oldest[0]}.{oldest[1]} or more; {remedy}"
    return f"{build} has no kernels for {name}; install a build for a newer CUDA from {BUILDS}"


def missing_headers() -> str | None:
    """Triton compiles a C extension at its first launch. If that fails, its error is only the command line."""
    if Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return None
    package = f"python{sysconfig.get_python_version()}-dev"
    return f"Triton needs Python.h; install Python's headers, which on Debian and Ubuntu are {package}"
