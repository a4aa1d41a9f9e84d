"""Ways to guess the target's next tokens. A drafter can change the speed, and never the answer."""

from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter, Listener

__all__ = ["DeviceDraft", "Draft", "DraftContext", "Drafter", "Listener"]
