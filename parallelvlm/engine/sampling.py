"""From logits to a token: the checkpoint's generation config, with noise that depends only on the seed."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from parallelvlm.engine.constraints import Constraint
from parallelvlm.engine.penalties import CountPenalty, LogitBias
from parallelvlm.errors import OptionError, ParallelVLMError, first_line
from parallelvlm.models.generation_config import eos_ids
from parallelvlm.options import ANSWER_TOKENS, GenerationOptions
from parallelvlm.runtime.finite import NonFiniteLogits, is_finite
from parallelvlm.runtime.noise import gumbel, noise_key

# Settings that change generate's tokens and are not implemented here, with the values that turn them off.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "token_healing": (False,),
    "cache_implementation": ("dynamic", "static", "hybrid", "offloaded", "offloaded_static"),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config", "max_time"), ()),
    **dict.fromkeys(("forced_bos_token_id", "exponential_decay_length_penalty", "top_h"), ()),
}
COLD, COLDEST = 0.01, 1e-30  # temperatures. The second is as good as any below it, and fits in float32
CUT_OFF = 2.0  # what a drafter's candidate loses if top-k or top-p would drop it, as the target's might stay
LOWEST = torch.finfo(torch.float32).min
# A setting, the value at which it does nothing, and what makes its processor.
Table = list[tuple[str, object, Callable[[Any], Callable[..., Tensor]]]]


class Sampler:
    """The rules of one answer. It holds no state: `answer` is always the new tokens so far, or a guess at them."""

    def __init__(
        self,
        config: hf.GenerationConfig,
        options: GenerationOptions,
        prompt: Sequence[int],
        tokenizer: Any,
        vocabulary: int,
        constraint: Constraint | None = None,
    ) -> None:
        given = {name: value for name, value in vars(options).items() if value is not None}
        settings: dict[str, Any] = {"top_k": 50}
        settings |= {name: value for name, value in config.to_dict().items() if value is not None}
        settings |= given
        for name, harmless in UNSUPPORTED.items():
            if name in settings and settings[name] not in harmless:
                raise ParallelVLMError(f"the model's generation_config sets {name}={settings[name]}: not supported")
        if settings.get("temperature") == 0:
            settings["do_sample"] = False
        elif not settings.get("do_sample") and (idle := given.keys() & {"temperature", "top_k", "top_p", "min_p"}):
            warnings.warn(f"{' and '.join(sorted(idle))} will have no effect without do_sample=True", stacklevel=2)

        self.max_new_tokens = settings["max_new_tokens"] = options.max_new_tokens or ANSWER_TOKENS
        self.vocabulary, self.constraint, self.logprobs = vocabulary, constraint, options.logprobs
        self.seed = int(settings["seed"]) if settings.get("do_sample") else None
        self.temperature = max(float(settings.get("temperature", 1)), COLDEST) if settings.get("do_sample") else 1.0
        self.top_k = min(int(settings["top_k"]), vocabulary)
        self._prompt, self.prompt_length = torch.tensor(prompt), len(prompt)
        self._repairs_logits = bool(settings.get("remove_invalid_values"))
        self.eos = [] if options.ignore_eos else eos_ids(config)
        self.bias = LogitBias(options.biases, vocabulary) if options.logit_bias else None
        counting = options.presence_penalty or 0.0, options.frequency_penalty or 0.0
        self.count_penalty = CountPenalty(*counting, len(prompt)) if any(counting) else None
        try:
            own = {"logit_bias": self.bias, "count_penalty": self.count_penalty}
            self.processors, self.warpers = _processors(settings | own, len(prompt), self.eos)
            stops = settings.get("stop_strings")
            self._stops = hf.StopStringCriteria(tokenizer, stops) if stops else None
        except ValueError as error:
            raise OptionError(first_line(error)) from error
        self.penalties = [each for each in self.processors if isinstance(each, hf.RepetitionPenaltyLogitsProcessor)]
        self._repeated = self._prompt.unique() if self.penalties else self._prompt[:0]

    def _ids(self, answer: Sequence[int]) -> Any:
        return torch.cat([self._prompt, torch.tensor(answer, dtype=torch.long)])[None]

    def _raw(self, logits: Tensor) -> Tensor:
        """A copy. A drafter's logits may be narrower or wider."""
        scores = logits[: self.vocabulary].to("cpu", torch.float32, copy=True)
        missing = self.vocabulary - len(scores)
        return torch.nn.functional.pad(scores, (0, missing), value=-math.inf) if missing else scores

    def check_finite(self, logits: Tensor) -> Tensor:
        """Returns a copy of one row on the host, or raises if no token can be picked from it."""
        scores = self._raw(logits)
        if not (self._repairs_logits or is_finite(scores)):
            raise NonFiniteLogits.of(logits.dtype)
        return scores

    def scores(self, logits: Tensor, answer: Sequence[int]) -> Tensor:
        """[vocabulary]: the next token is the highest."""
        scores = self.check_finite(logits)
        if self.processors:
            ids, batch = self._ids(answer), scores[None]
            for processor in self.processors:
                batch = processor(ids, batch)
            scores = batch[0]
        if self.constraint and (legal := self.constraint.allowed(answer)) is not None:
            scores = scores.where(legal, -math.inf)
            if scores.max() == -math.inf:  # the constraint outranks a rule that bans all that it allows
                scores = self._raw(logits).where(legal, -math.inf)
        if self.seed is None:
            return scores
        # Top-k goes first, ties included, so that sorting and noise cost k tokens and not the vocabulary.
        least = float(scores.topk(self.top_k).values[-1]) if self.top_k else -math.inf
        least = max(least, min(LOWEST, float(scores.max()))) if self.constraint else least
        allowed = torch.from_numpy(np.flatnonzero(scores.numpy() >= least))
        batch = self.tempered(scores[None, allowed])
        for warper in self.warpers:
            batch = warper(None, batch)
        return scores.fill_(-math.inf).index_put_((allowed,), batch[0] + self.noise(len(answer), allowed))

    def tempered(self, scores: Tensor) -> Tensor:
        """[rows, candidates] over the temperature. Near 0 they count from the best, or noise would be rounded off."""
        if self.temperature < COLD:
            scores = scores - scores.amax(1, keepdim=True)
        return scores / self.temperature

    def noise_key(self, written: int) -> int:
        assert self.seed is not None
        return noise_key(self.seed, self.prompt_length + written)

    def noise(self, written: int, tokens: Tensor) -> Tensor:
        """What sampling adds to these tokens' scores once the answer has `written` tokens."""
        return gumbel(self.noise_key(written), tokens)

    def pick(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, float]:
        """The next token, and how far ahead of the runner-up it is, in logits."""
        token, _, gap = self._best_two(logits, answer)
        return token, gap

    def best_two(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, int, float]:
        """A drafter's pick, its runner-up and the gap. If its logits are not finite, any guess will do."""
        try:
            return self._best_two(logits, answer)
        except NonFiniteLogits:
            return self._best_two(torch.zeros_like(logits), answer)

    def _best_two(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, int, float]:
        scores = self.scores(logits, answer).numpy()  # NumPy's argmax is several times quicker
        token = int(scores.argmax())
        best, scores[token] = float(scores[token]), -math.inf
        runner_up = int(scores.argmax())
        return token, runner_up, (best - float(scores[runner_up])) * self.temperature

    def repeats(self, answer: Sequence[int]) -> Tensor:
        """The tokens that the penalties fall on: with a repetition penalty the prompt's, and then the answer."""
        return torch.cat([self._repeated, torch.tensor(answer, dtype=torch.long)])

    def guess(self, logits: Tensor, written: int, repeats: Tensor, count: int = 1) -> Tensor:
        """A drafter's best `count` picks, with no wait for the device. It ignores the rules that ban tokens."""
        scores: Any = logits[None, : self.vocabulary].float()
        if self.bias:
            scores = self.bias(None, scores)
        for penalty in self.penalties:
            scores = penalty(repeats[None].clamp(max=scores.shape[1] - 1), scores)
        if self.count_penalty:
            scores = self.count_penalty.after(repeats[None, len(self._repeated) :], scores)
        if self.seed is None:
            return torch.argmax(scores, 1) if count == 1 else torch.topk(scores[0], count).indices
        batch, tokens = torch.topk(scores, min(max(self.top_k or self.vocabulary, count), scores.shape[1]))
        batch = self._warped(self.tempered(batch))
        return tokens[0, (batch + self.noise(written, tokens))[0].topk(count).indices]

    def rescore(self, logits: Tensor, tokens: Tensor, written: int, repeats: Tensor) -> Tensor:
        """The same rules on a drafter's logits for just these tokens. The scores are in logits, and all finite."""
        if self.bias:
            logits = logits + self.bias.on(logits.device)[tokens.clamp(max=self.vocabulary - 1)]
        for rule in self.penalties:
            penalised = torch.where(logits < 0, logits * rule.penalty, logits / rule.penalty)
            logits = penalised.where((tokens[:, None] == repeats).any(1), logits)
        if self.count_penalty:
            logits = logits - self.count_penalty.of((tokens[:, None] == repeats[len(self._repeated) :]).sum(1))
        if self.seed is None:
            return logits
        scores = self.tempered(logits[None])
        least = scores.topk(min(self.top_k or len(logits), len(logits))).values[:, -1:]
        is_dropped = self._warped(scores.masked_fill(scores < least, -math.inf)).isinf()
        return (scores - CUT_OFF * is_dropped + self.noise(written, tokens))[0] * self.temperature

    def _warped(self, scores: Tensor) -> Tensor:
        for warper in self.warpers:
            scores = scores if isinstance(warper, hf.EtaLogitsWarper) else warper(None, scores)  # that one would wait
        return scores

    def finish_reason(self, answer: Sequence[int]) -> str | None:
        if answer[-1] in self.eos or (self._stops and self._stops(self._ids(answer), None).item()):
            return "stop"
        return "length" if len(answer) >= self.max_new_tokens else None


class _MinLength(hf.MinLengthLogitsProcessor):
    """Bans the end tokens in place. transformers' processor builds a mask of the whole vocabulary for each token."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if input_ids.shape[-1] < self.min_length:
            scores[:, self.eos_token_id[self.eos_token_id < scores.shape[1]]] = -math.inf
        return scores


def _processors(settings: dict[str, Any], prompt_length: int, eos: list[int]) -> list[list[Callable[..., Tensor]]]:
    """The logits processors before temperature and top-k, and those after. transformers' are in generate's order."""
    if "min_new_tokens" in settings:
        settings = settings | {"min_length": settings["min_new_tokens"] and prompt_length + settings["min_new_tokens"]}
    last = prompt_length + settings["max_new_tokens"]
    table: Table = [
        ("logit_bias", None, lambda made: made),
        ("sequence_bias", None, hf.SequenceBiasLogitsProcessor),
        ("repetition_penalty", 1, lambda penalty: hf.RepetitionPenaltyLogitsProcessor(float(penalty))),
        ("count_penalty", None, lambda made: made),
        ("no_repeat_ngram_size", 0, hf.NoRepeatNGramLogitsProcessor),
        ("bad_words_ids", None, lambda words: hf.NoBadWordsLogitsProcessor(words, eos or None)),
        *([("min_length", 0, lambda length: _MinLength(int(length), eos))] if eos else []),
        ("forced_eos_token_id", None, lambda token: hf.ForcedEOSTokenLogitsProcessor(last, token)),
        ("remove_invalid_values", False, lambda _: hf.InfNanRemoveLogitsProcessor()),
        ("suppress_tokens", None, hf.SuppressTokensLogitsProcessor),
        ("begin_suppress_tokens", None, lambda tokens: hf.SuppressTokensAtBeginLogitsProcessor(tokens, prompt_length)),
    ]
    warpers: Table = [
        ("top_p", 1, hf.TopPLogitsWarper),
        ("min_p", 0, hf.MinPLogitsWarper),
        ("typical_p", 1, hf.TypicalLogitsWarper),
        ("epsilon_cutoff", 0, hf.EpsilonLogitsWarper),
        ("eta_cutoff", 0, hf.EtaLogitsWarper),
    ]
    stages = (table, warpers if settings.get("do_sample") else [])
    return [[make(settings[name]) for name, off, make in stage if settings.get(name, off) != off] for stage in stages]
