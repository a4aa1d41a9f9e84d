"""What a run was begun with. Going on under other settings would mix two runs, so it is refused."""

from pathlib import Path
from typing import Any

from parallelvlm.drafting.block.checkpoint import same_weights, signature
from parallelvlm.errors import ParallelVLMError
from parallelvlm.models import Vlm
from parallelvlm.system.storage import check_settings, read_record, reading, write_json

FORMAT_VERSION = 1  # of a run's folder
WEIGHTS = "fit.safetensors"  # in its state, with the optimiser's moments


def _repair(path: Path) -> str:
    return f"restore it, or delete {path.parent} to have all of that made again"


def recorded_data(path: Path) -> dict[str, Any]:
    return dict(read_record(path / "data.json", FORMAT_VERSION, _repair(path / "data.json")))


def recorded_state(path: Path) -> dict[str, Any]:
    """Its `answers` is how many it trains on, and no option, so that is left out."""
    recorded = read_record(path / "settings.json", FORMAT_VERSION, _repair(path / "settings.json"))
    return {name: value for name, value in recorded.items() if name != "answers"}


def recorded_options(path: Path) -> dict[str, Any]:
    """Those that earlier commands gave. A command that leaves one out goes on with it."""
    return dict(read_record(path / "options.json", FORMAT_VERSION, _repair(path / "options.json")))


def record_options(path: Path, options: dict[str, Any]) -> None:
    write_json(path / "options.json", {"format_version": FORMAT_VERSION} | options)


def _begin(path: Path, target: Vlm, settings: dict[str, Any], accelerator: Any, remedy: str, holds: str) -> None:
    settings = settings | {"lossy": list(target.lossy) or None, "adapter": target.adapter}  # None if it lacks them
    repair = _repair(path)
    recorded = read_record(path, FORMAT_VERSION, repair)
    if recorded:
        precision = "fast" if "precision" in (recorded.get("lossy") or ()) else "exact"
        check_settings(path.parent, {"precision": precision}, {"precision": target.precision}, remedy)
    check_settings(path.parent, recorded, settings, remedy)
    with reading(path, repair):
        if "signature" in recorded and not same_weights(recorded["signature"], target.stack):  # optional in a state
            raise ParallelVLMError(f"{path.parent} holds {holds} another model, {recorded['model']}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process and not recorded:
        about = {"format_version": FORMAT_VERSION, "model": target.name, "signature": signature(target.stack)}
        write_json(path, about | settings)
    accelerator.wait_for_everyone()


def begin_data(path: Path, target: Vlm, settings: dict[str, Any], accelerator: Any) -> None:
    remedy = "give the same options, or another folder"
    _begin(path / "data.json", target, settings, accelerator, remedy, "the answers of")


def begin_state(path: Path, target: Vlm, settings: dict[str, Any], accelerator: Any) -> None:
    settings = settings | {"processes": accelerator.num_processes}
    _begin(path / "settings.json", target, settings, accelerator, _anew(path), "a run for")


def check_state(path: Path, settings: dict[str, Any]) -> None:
    """Checks a stored run against those settings that are known before any answer is written."""
    check_settings(path, recorded_state(path), settings, _anew(path))


def check_videos(path: Path, digest: str | None) -> None:
    """Weights fit only the vocabulary and the scales of the answers that they were trained on."""
    if recorded_state(path).get("videos", digest) != digest:  # optional in a state
        raise ParallelVLMError(f"{path} was begun with other videos or --takes; {_anew(path)}")


def _anew(state: Path) -> str:
    return f"give the same options, or delete {state} to train anew on the stored data, or {state.parent} to start over"
