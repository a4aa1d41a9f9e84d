"""What a run was begun with. Going on under other settings would mix two runs, so it is refused."""

from pathlib import Path
from typing import Any

from parallelvlm.drafters.block.checkpoint import same_weights, signature
from parallelvlm.errors import ParallelVLMError
from parallelvlm.models import Vlm
from parallelvlm.storage import check_record, write_json
from parallelvlm.training.folder import FORMAT_VERSION


def _write(path: Path, record: dict[str, Any], accelerator: Any) -> None:
    accelerator.wait_for_everyone()
    if accelerator.is_main_process and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION} | record)
    accelerator.wait_for_everyone()


def begin_data(path: Path, target: Vlm, settings: dict[str, Any], accelerator: Any) -> None:
    recorded = check_record(path / "data.json", FORMAT_VERSION, settings, "give the same options, or another folder")
    if recorded and not same_weights(recorded["signature"], target.stack):
        raise ParallelVLMError(f"{path} holds the answers of another model, {recorded['model']}")
    _write(path / "data.json", {"model": target.name, "signature": signature(target.stack)} | settings, accelerator)


def begin_state(path: Path, settings: dict[str, Any], accelerator: Any) -> None:
    settings = settings | {"processes": accelerator.num_processes}
    remedy = f"give the same options, or delete {path} to train anew"
    check_record(path / "settings.json", FORMAT_VERSION, settings, remedy)
    _write(path / "settings.json", settings, accelerator)
