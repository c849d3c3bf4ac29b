"""What Prometheus reads."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from elm.infer.engine import Engine
from elm.infer.results import Generation

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        for name, meaning, read in (
            ("sequences_running", "Sequences in the batch.", lambda: len(engine.scheduler.running)),
            ("sequences_waiting", "Sequences in the queue.", lambda: len(engine.scheduler.waiting)),
            ("kv_pages", "Pages of the KV pools.", lambda: engine.scheduler.state.num_pages),
            ("kv_pages_free", "Pages that no sequence holds.", lambda: engine.scheduler.state.num_free_pages),
            ("preemptions", "Times that a sequence gave up its pages.", lambda: engine.scheduler.preemptions),
        ):
            Gauge(f"elm_{name}", meaning, registry=registry).set_function(read)
        self._finished = Counter("elm_completions", "Answers, by how they ended.", ["reason"], registry=registry)
        self._prompt = Counter("elm_prompt_tokens", "Tokens of prompts.", registry=registry)
        self._cached = Counter("elm_cached_tokens", "Prompt tokens from the prefix cache.", registry=registry)
        self._generated = Counter("elm_generated_tokens", "Tokens of answers.", registry=registry)
        self.first_token, self.duration = (
            Histogram(f"elm_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in (("first_token", "Time to a request's first token."), ("request", "Time to its last."))
        )

    def count(self, result: Generation) -> None:
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(result.cached_tokens)
        for output in result.outputs:
            self._finished.labels(output.finish_reason).inc()
            self._generated.inc(len(output.token_ids))
