"""What drafting keeps of earlier answers. It changes how fast an answer comes, and never what it says."""

from dataclasses import dataclass, field

from parallelvlm.drafting.recycling import SuccessorTable
from parallelvlm.drafting.trigrams import Trigrams


@dataclass(frozen=True)
class AnswerHistory:
    successors: SuccessorTable = field(default_factory=SuccessorTable)
    trigrams: Trigrams = field(default_factory=Trigrams)  # of constrained answers alone
