"""Puts what is said in a conversation's videos into its messages.

A transcript follows its video, so every question shares its prefill. If it is too long, an even sample goes there, and
each question brings the lines that bear on it. A turn's text depends on no later turn, so a chat only ever grows.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from parallelvlm.answer import Cue
from parallelvlm.models.template import Message, Template
from parallelvlm.options.speech import TRANSCRIPT_TOKENS
from parallelvlm.prompts.fitting import Limit
from parallelvlm.prompts.frame_choice import FrameChooser, PromptMedia
from parallelvlm.speech import Transcript
from parallelvlm.speech.excerpts import as_lines, bearing_on, spread

WHOLE = "Transcript of what is said in {video}:\n{lines}\n"
SAMPLE = "Some of what is said in {video}:\n{lines}\n"
EXCERPT = "The speaker in {video} says:\n{lines}\n"
UNHEARD = (
    "There is no audio for {video}, so nothing that is said can be heard."
    ' If the question is about speech, reply: "I cannot hear the audio."\n\n'
)
QUESTION = "Question: "  # a small model answers better when it is marked


class Narrated(NamedTuple):
    messages: list[Message]
    cues: list[Cue]  # those of the first video that the messages have

    @property
    def questions(self) -> list[str]:
        """The text of each turn of the user's, for messages that have one text in each."""
        return [message["content"][-1]["text"] for message in self.messages if message["role"] == "user"]


class VideoNarration:
    """The transcript of one video. Each method gives a text, and the numbers of the lines in it."""

    def __init__(self, transcript: Transcript, name: str, template: Template, budget: int) -> None:
        self._name, self._is_unheard, self.budget = name, bool(transcript.problem), budget
        self.lines = as_lines(transcript)
        self._costs = [len(template.text_ids(str(line))) for line in self.lines]
        self.tokens = sum(self._costs)

    def _written(self, form: str, numbers: Iterable[int]) -> tuple[str, list[int]]:
        numbers = list(numbers)
        lines = "".join(str(self.lines[number]) for number in numbers)
        return form.format(video=self._name, lines=lines) if numbers else "", numbers

    def after_video(self) -> tuple[str, list[int]]:
        if self._is_unheard:
            return UNHEARD.format(video=self._name), []
        if self.tokens <= self.budget:
            return self._written(WHOLE, range(len(self.lines)))
        return self._written(SAMPLE, spread(self._costs, self.budget // 2))

    def before_question(self, question: str) -> tuple[str, list[int]]:
        if self.tokens <= self.budget:
            return "", []
        return self._written(EXCERPT, bearing_on(question, self.lines, self._costs, self.budget // 2))


class Narration:
    def __init__(
        self, transcripts: Sequence[Transcript], template: Template, max_tokens: int | None, device_type: str
    ) -> None:
        """There is a transcript for each video. Those with cues share the budget of tokens."""
        default = TRANSCRIPT_TOKENS["cpu" if device_type == "cpu" else "other"]
        budget = max_tokens or min(default, template.family.context // 4)
        self._spoken = max(sum(bool(transcript.cues) for transcript in transcripts), 1)
        names = ["the video"] if len(transcripts) == 1 else [f"video {at + 1}" for at in range(len(transcripts))]
        self._videos = [
            VideoNarration(transcript, name, template, budget // self._spoken)
            for transcript, name in zip(transcripts, names, strict=True)
        ]
        self.is_empty = not any(transcript.cues or transcript.problem for transcript in transcripts)
        for problem in filter(None, (transcript.problem for transcript in transcripts)):
            warnings.warn(f"the model is told that it hears nothing: {problem}", stacklevel=2)

    @property
    def most_tokens(self) -> int:
        """A bound on the lines of a first turn."""
        return sum(min(video.tokens, video.budget) for video in self._videos)

    def fit(self, chooser: FrameChooser, prompt: Sequence[Message], media: PromptMedia) -> None:
        """Lowers the budget to what the frames leave of the context, but not below an eighth of that."""
        if self.most_tokens:
            left = Limit.of_context(chooser.family).goal - chooser.tokens(prompt, media)[0]
            for video in self._videos:
                video.budget = min(video.budget, max(left, chooser.family.context // 8) // self._spoken)

    def added_to(self, messages: Sequence[Message]) -> Narrated:
        if self.is_empty:
            return Narrated(list(messages), [])
        shown: dict[VideoNarration, set[int]] = {}  # the lines so far, of the videos so far
        narrated = [self._message(message, shown) if message["role"] == "user" else message for message in messages]
        first = self._videos[0]
        return Narrated(narrated, [cue for number in sorted(shown[first]) for cue in first.lines[number].cues])

    def _message(self, message: Message, shown: dict[VideoNarration, set[int]]) -> Message:
        parts = [dict(part) for part in message["content"]]
        question = " ".join(part.get("text", "") for part in parts)
        after = [at + 1 for at, part in enumerate(parts) if part["type"] == "video"]
        added = dict.fromkeys(after or [0], "")  # by the part that it goes before
        for at, video in zip(after, self._videos[len(shown) :], strict=False):
            added[at], numbers = video.after_video()
            shown[video] = set(numbers)
        for video in shown:
            text, numbers = video.before_question(question)
            added[max(added)] += text
            shown[video].update(numbers)
        if added.get(last := len(parts) - 1) and "text" in parts[last]:
            added[last] += QUESTION
        for at, text in reversed(added.items()):
            if at < len(parts) and "text" in parts[at]:  # a template may put something between two texts
                parts[at]["text"] = text + parts[at]["text"]
            elif text:
                parts.insert(at, {"type": "text", "text": text})
        return message | {"content": parts}
