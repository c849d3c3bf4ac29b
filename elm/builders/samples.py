"""The model's greedy answers to the first prompts of its data, before and after training, for the report."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.builders.engine import EnginePlan, resolve_engine
from elm.builders.model import ModelPlan
from elm.builders.rollouts import beside_training
from elm.config import RunConfig
from elm.data import Batches
from elm.errors import ConfigError
from elm.files import write_text
from elm.infer.sampling.params import SamplingParams
from elm.parallel.hosts import is_primary

SAMPLE_TOKENS = 48


@dataclass(frozen=True)
class SamplesPlan:
    engine: EnginePlan
    prompts: list[list[int]]
    max_tokens: int

    def write_before(self, model: Any, path: Path) -> None:
        _write(path, [{"prompt": prompt, "before": text} for prompt, text in self._answers(model)])

    def write_after(self, model: Any, path: Path) -> None:
        earlier = {}
        # The run may have begun with fewer samples or none, and the file may have been edited.
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier = {sample["prompt"]: sample for sample in json.loads(path.read_bytes())}
        _write(
            path, [earlier.get(prompt, {"prompt": prompt}) | {"output": text} for prompt, text in self._answers(model)]
        )

    def _answers(self, model: Any) -> list[tuple[str, str]]:
        engine = self.engine.build(model)
        results = engine.generate(self.prompts, SamplingParams(max_tokens=self.max_tokens, temperature=0))
        return [
            (engine.preprocessor.decode(result.prompt_token_ids, skip_special_tokens=False), result.outputs[0].text)
            for result in results
        ]


def resolve_samples(config: RunConfig, model: ModelPlan, batches: Batches) -> SamplesPlan | None:
    if not config.trainer.sample_generations:
        return None
    if not model.description.is_decoder:
        task = model.description.task
        raise ConfigError(f"needs a causal-lm, and this model is for {task}.", "trainer.sample_generations")
    positions = model.description.spec.max_positions
    max_tokens = min(SAMPLE_TOKENS, positions // 2)
    longest_prompt = positions - max_tokens
    prompts = [prompt[-longest_prompt:] for prompt in batches.sample_prompts(config.trainer.sample_generations)]
    max_length = max(map(len, prompts)) + max_tokens
    return SamplesPlan(resolve_engine(beside_training(config, max_length), model.abstract()), prompts, max_tokens)


def _write(path: Path, samples: list[dict[str, str]]) -> None:
    if is_primary():
        write_text(path, json.dumps(samples, indent=2) + "\n")
