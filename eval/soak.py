"""Many requests to one server, with bad ones and disconnects among them: is every good one answered, and memory flat?

python -m parallelvlm.eval.soak VIDEO... [--requests 500] [FLAGS OF `serve`]
"""

import argparse
import base64
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from parallelvlm.eval import servers
from parallelvlm.eval.tables import table
from parallelvlm.options import DEFAULT_MODEL

ROUTE, CLIENTS, CLIPS, TOKENS, READINGS = "/v1/chat/completions", 4, 24, 8, 5
KINDS = {"plain": 3, "streamed": 2, "schema": 1, "bad video": 1, "bad option": 1, "leaves early": 1, "leaves late": 1}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "string"}}}}


def went_right(client: httpx.Client, kind: str, body: dict[str, Any]) -> bool:
    endless = body | {"max_tokens": 1000, "ignore_eos": True}
    if kind == "leaves early":
        with suppress(httpx.TimeoutException):
            client.post(ROUTE, json=endless, timeout=httpx.Timeout(None, read=0.05))
        return True
    if kind == "leaves late":
        with client.stream("POST", ROUTE, json=endless | {"stream": True}) as response:
            return next(response.iter_lines()).startswith('data: {"id"')
    more: dict[str, dict[str, Any]] = {
        "streamed": {"stream": True},
        "schema": {"response_format": SCHEMA},
        "bad option": {"best_of": 3},
    }
    response = client.post(ROUTE, json=body | more.get(kind, {}))
    if kind.startswith("bad"):
        return response.status_code == httpx.codes.BAD_REQUEST
    return response.is_success and any(f'"finish_reason": "{reason}"' in response.text for reason in ("stop", "length"))


def reading(client: httpx.Client, name: str) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return next(sample.value for family in families for sample in family.samples if sample.name == name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=500)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        files = [path.read_bytes() for path in servers.fresh_clips(arguments.videos, CLIPS, Path(folder))]
    chance, outcomes, rows = random.Random(0), Counter[tuple[str, bool]](), []

    def body(kind: str) -> dict[str, Any]:
        data = chance.choice(files)[: 100 if kind == "bad video" else None]
        return servers.request_body(arguments.model, f"data:video/mp4;base64,{base64.b64encode(data).decode()}", TOKENS)

    with (
        servers.running([*servers.OURS, "--model", arguments.model, *flags]) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for _ in range(READINGS):
            kinds = chance.choices(list(KINDS), list(KINDS.values()), k=arguments.requests // READINGS)
            outcomes.update(
                zip(kinds, pool.map(went_right, [client] * len(kinds), kinds, map(body, kinds)), strict=True)
            )
            wrong = sum(count for (_, right), count in outcomes.items() if not right)
            rows.append([outcomes.total(), wrong, f"{reading(client, 'process_resident_memory_bytes') / 1e6:.0f}"])
    print(table(["requests", "gone wrong", "memory, MB"], rows))
    print("\n" + ", ".join(f"{kind}: {outcomes[kind, True]}" for kind in KINDS))
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
