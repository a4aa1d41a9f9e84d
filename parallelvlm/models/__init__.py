"""Where the engine meets transformers."""

from parallelvlm.models.layout import PromptLayout
from parallelvlm.models.vlm import Vlm

__all__ = ["PromptLayout", "Vlm"]
