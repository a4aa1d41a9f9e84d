"""Captions in JSON, with and without a schema: how many validate, and what a token costs. It needs jsonschema.

python -m parallelvlm.eval.structured VIDEO...
"""

import argparse
import json
from collections import defaultdict

import jsonschema

from parallelvlm import Answer, VideoSpecDecoder, load_video
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.eval import machine
from parallelvlm.eval.tables import machine_line, table
from parallelvlm.options import DEFAULT_MODEL

QUESTION = 'Describe this video as a JSON object with a "summary", a list of "objects", and "indoors" as true or false.'
FIELDS = {
    "summary": {"type": "string", "maxLength": 200},
    "objects": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 5},
    "indoors": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (json.JSONDecodeError, jsonschema.ValidationError):
        return False
    return True


def figures(answers: list[Answer]) -> list[object]:
    ended = [answer.text for answer in answers if answer.finish_reason == "stop"]
    tokens = sum(answer.stats.new_tokens - 1 for answer in answers)
    passes = sum(answer.stats.target_passes for answer in answers)
    seconds = sum(answer.stats.decode_seconds for answer in answers)
    counts = [len(answers), len(ended), sum(map(is_valid, ended)), tokens]
    return [*counts, f"{tokens / passes:.2f}", f"{1e3 * seconds / tokens:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--num-frames", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    quiet_loading()
    plain, answers = VideoSpecDecoder.from_pretrained(arguments.model), defaultdict(list)
    constrained = plain.with_drafter("auto")  # so that neither drafts from the other's answer about the same video
    options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    for path in arguments.videos:
        note(path)
        video = load_video(path, arguments.num_frames)
        for name, decoder, schema in (("no schema", plain, None), ("schema", constrained, SCHEMA)):
            answers[name].append(decoder.generate(video, QUESTION, json_schema=schema, **options))
    header = ["method", "replies", "ended by themselves", "of those, valid", "tokens", "tokens/pass", "ms/token"]
    print(table(header, [[name, *figures(own)] for name, own in answers.items()]))
    print(f"\n{machine_line(machine.describe(decoder.device))}")


if __name__ == "__main__":
    main()
