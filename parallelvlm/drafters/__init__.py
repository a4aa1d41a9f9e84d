"""Ways to guess the target's next tokens. A drafter can change the speed, and never the answer."""

from parallelvlm.drafters.device import DeviceDraft
from parallelvlm.drafters.protocol import Brief, Draft, Drafter, Listener

__all__ = ["Brief", "DeviceDraft", "Draft", "Drafter", "Listener"]
