"""Samplers, and their picks on the host and on a device."""

import transformers as hf

from parallelvlm.engine.device_sampling import DeviceSampler
from parallelvlm.engine.sampling import Sampler
from parallelvlm.options import GenerationOptions

PENALISED = {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {5: 1, 60: 2}}


def sampler(seed, vocabulary, **options):
    return Sampler(
        hf.GenerationConfig(), GenerationOptions(do_sample=True, seed=seed, **options), [1], None, vocabulary
    )


def picks_of(sampler, logits, *rows):
    picker = DeviceSampler(sampler, logits.device)
    return picker.read(*picker.queue(logits, *rows))
