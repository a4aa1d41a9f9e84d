"""A block drafter's shape, as DFlash's `config.json` gives it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from parallelvlm.drafters.block.context import VISUAL_ROWS, tap_layers

FORMAT_VERSION = 1
OURS = "parallelvlm"  # the config section, and the tensor prefix, of all that the public formats lack


def is_block_config(settings: Mapping[str, Any]) -> bool:
    return "dflash_config" in settings or any("DFlash" in name for name in settings.get("architectures") or ())


@dataclass(frozen=True)
class BlockConfig:
    settings: dict[str, Any]  # config.json

    @property
    def qwen3(self) -> Any:
        return Qwen3Config.from_dict({name: value for name, value in self.settings.items() if name != OURS})

    @property
    def ours(self) -> dict[str, Any]:
        return dict(self.settings.get(OURS, {}))

    def value(self, name: str, default: Any = None) -> Any:
        """Published configs have these in `dflash_config` or at the top."""
        return self.settings.get("dflash_config", {}).get(name, self.settings.get(name, default))

    @property
    def taps(self) -> list[int]:
        default = tap_layers(self.settings["num_target_layers"], self.settings["num_hidden_layers"])
        return list(self.value("target_layer_ids", default))

    @property
    def block_size(self) -> int:
        return int(self.value("block_size", 16))

    @property
    def visual_rows(self) -> int:
        return int(self.ours.get("visual_rows", VISUAL_ROWS))
