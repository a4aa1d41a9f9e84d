"""An answer on its way from the server to `ask --server`. It has all that the command shows."""

from dataclasses import asdict, replace
from typing import Any

from parallelvlm.answer import Answer, Cue, Logprob, Stats


def answer_to_json(answer: Answer) -> dict[str, Any]:
    return asdict(replace(answer, drafted=[], gaps=[], kept=None, timeline=[]))


def answer_from_json(fields: dict[str, Any]) -> Answer:
    logprobs = fields["logprobs"] and [Logprob(**each) for each in fields["logprobs"]]
    cues = [Cue(*each) for each in fields["transcript"]]
    return replace(Answer(**fields), stats=Stats(**fields["stats"]), logprobs=logprobs, transcript=cues)
