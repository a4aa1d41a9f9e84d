"""OpenAI's sampling rules, against transformers' `generate` with those rules written out."""

from collections import Counter

import pytest

from parallelvlm import ParallelVLMError

from support import tiny

LONG = {"max_new_tokens": 40, "min_new_tokens": 40}


def counting(prompt_length, presence, frequency):
    def rule(ids, scores):
        for token, count in Counter(ids[0, prompt_length:].tolist()).items():
            scores[0, token] -= presence + frequency * count
        return scores

    return rule


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, -0.7), (-2, 0.6)])
def test_penalties_and_a_bias_give_the_references_tokens_with_every_drafter(stock, video, presence, frequency):
    inputs, biases = stock.inputs(video, "Why?"), {5: 2.0, "77": 3, 130: -100}
    rules = {"logits_processor": [counting(inputs["input_ids"].shape[1], presence, frequency)]}
    rules["sequence_bias"] = [[[int(token)], float(bias)] for token, bias in biases.items()]
    wanted = stock.generate(inputs, repetition_penalty=1.1, **rules, **LONG)
    assert wanted != stock.generate(inputs, repetition_penalty=1.1, sequence_bias=rules["sequence_bias"], **LONG)
    own = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": biases}
    for drafter in ("none", "lookup", "self"):
        answer = tiny.decoder_of(stock, drafter).generate(video, "Why?", repetition_penalty=1.1, **own, **LONG)
        assert answer.token_ids == wanted


@pytest.mark.families("smolvlm")
def test_min_p_keeps_only_tokens_near_the_best(decoder, video):
    options = {"do_sample": True, "seed": 1, "logprobs": 1, **LONG, "min_new_tokens": 0}

    def furthest(min_p):
        answer = decoder.generate(video, "Why?", min_p=min_p, **options)
        allowed = decoder._engine.target.generation_config.suppress_tokens
        return max(each.top[0][1] - each.logprob for each in answer.logprobs if each.top[0][0] not in allowed)

    assert 0 < furthest(0.5) <= 0.694 < furthest(0)


@pytest.mark.families("smolvlm")
@pytest.mark.parametrize(
    "wrong",
    [
        {"presence_penalty": 2.5},
        {"frequency_penalty": float("nan")},
        {"min_p": 2},
        *({"logit_bias": biases} for biases in ([1], {"the": 1}, {-1: 1}, {1: 101}, {10**6: 1})),
    ],
)
def test_a_wrong_value_is_named(decoder, video, wrong):
    with pytest.raises(ParallelVLMError, match=next(iter(wrong))):
        decoder.generate(video, "Why?", **wrong)
