"""Where the engine meets transformers."""

from parallelvlm.models.footage import Footage
from parallelvlm.models.vlm import Vlm

__all__ = ["Footage", "Vlm"]
