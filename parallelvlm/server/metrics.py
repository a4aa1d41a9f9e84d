"""Prometheus metrics. docs/server.md lists them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from parallelvlm import Stats

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
TOTALS = {  # by the name of a counter: its field in `Stats`, and what it counts
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts"),
    "cached_prompt_tokens": ("reused_tokens", "Tokens in prompts that the prefix cache had"),
    "encoded_frames": ("encoded_frames", "Frames that the vision tower ran on"),
    "generated_tokens": ("new_tokens", "Tokens in answers"),
    "target_passes": ("target_passes", "Decode passes, counted for each answer in them"),
    "drafted_tokens": ("drafted_tokens", "Tokens that drafters proposed"),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that were accepted"),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, summary: str) -> Histogram:
            return Histogram(f"parallelvlm_{name}_seconds", summary, registry=registry, buckets=SECONDS)

        self.requests = Counter("parallelvlm_requests", "By status; 499 is a disconnect", ["status"], registry=registry)
        self.waiting = Gauge("parallelvlm_requests_waiting", "In the queue or being prefilled", registry=registry)
        self.running = Gauge("parallelvlm_requests_running", "Past their first token", registry=registry)
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first text")
        self.latency = histogram("request_latency", "From a request's arrival to its last token")
        self._per_token = histogram("time_per_output_token", "An answer's mean, after its first token")
        self._totals = {
            field: Counter(f"parallelvlm_{name}", summary, registry=registry)
            for name, (field, summary) in TOTALS.items()
        }

    def record(self, stats: Stats) -> None:
        for field, counter in self._totals.items():
            counter.inc(getattr(stats, field))
        if stats.tokens_per_second:
            self._per_token.observe(1 / stats.tokens_per_second)
