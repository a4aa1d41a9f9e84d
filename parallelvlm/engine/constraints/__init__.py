"""Constrained decoding: which tokens may come next. The sampler masks by it, and drafts are cut and extended by it."""

from parallelvlm.engine.constraints.choices import Choices
from parallelvlm.engine.constraints.protocol import Constraint, constrain_draft

__all__ = ["Choices", "Constraint", "constrain_draft"]
