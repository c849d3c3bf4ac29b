"""Running the tasks of lm-evaluation-harness on an elm model."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from elm.config import EvalConfig
from elm.config.validation import suggestion
from elm.console import warn
from elm.data import Chat
from elm.errors import ConfigError, DataError
from elm.evaluate import Metrics, Results
from elm.evaluate.likelihood import log_likelihoods
from elm.infer.engine import Engine
from elm.infer.sampling.params import SamplingParams
from elm.models.transformer import CausalLM
from elm.process import environment_variable

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def run_tasks(model: LM, names: Sequence[str], config: EvalConfig) -> Results:
    with (
        # The harness would fork to bootstrap its standard errors, which can deadlock a process with JAX's threads.
        environment_variable("DISABLE_MULTIPROC", "1"),
        # The harness prints some of its progress.
        redirect_stdout(sys.stderr),
        _restoring_random_state(),
    ):
        report: Any = simple_evaluate(
            model,
            tasks=list(names),
            task_manager=_find_tasks(names, config.include_path),
            num_fewshot=config.num_fewshot,
            limit=config.limit,
            apply_chat_template=config.apply_chat_template,
            log_samples=False,
            bootstrap_iters=1000,
            torch_random_seed=None,  # Any other value imports PyTorch.
        )
    order = dict.fromkeys([*names, *report["results"]])
    return {name: metrics for name in order if (metrics := _metrics(report["results"].get(name, {})))}


@contextmanager
def _restoring_random_state() -> Iterator[None]:
    """Undo the harness's seeding of the global generators of Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # A task's file, its templates and its dataset each raise their own types.
            raise DataError(f"{', '.join(task_list)} cannot be loaded: {type(error).__name__}: {error}") from error
        if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
            raise ConfigError(
                f"has {unsafe[0]}, which runs the code that the model writes. elm does not.", "eval.tasks"
            )
        return loaded


def _find_tasks(names: Sequence[str], folder: str | None) -> TaskManager:
    if folder is not None and not Path(folder).is_dir():
        raise ConfigError(f"{folder} is not a folder.", "eval.include_path")
    manager = _Tasks(include_path=folder, include_defaults=False)
    # Listing the harness's own thousands of tasks takes seconds. Only a group can refer to one of them.
    if not set(names) <= set(manager.all_subtasks):
        manager = _Tasks(include_path=folder)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        hint = suggestion(unknown[0], ["perplexity", *manager.all_tasks], 0.7)
        raise ConfigError(f"has {unknown[0]}, which is no task of lm-eval or of eval.include_path.{hint}", "eval.tasks")
    return manager


def _metrics(result: dict[str, Any]) -> Metrics:
    """Return the numeric results. The harness names each `metric,filter`, and the filter `none` is left out."""
    found = {name: value for name, value in result.items() if "," in name and isinstance(value, Real)}
    return {name.removesuffix(",none"): float(value) for name, value in found.items()}


class HarnessModel(TemplateLM):
    """An elm model for the harness, which tokenizes as the harness's Hugging Face back end does.

    `model` and `engine` are called when a task first needs them, which is after all tasks have loaded.
    """

    def __init__(
        self,
        chat: Chat,
        variables: dict[str, Any],
        max_length: int,
        model: Callable[[], CausalLM],
        engine: Callable[[], Engine],
    ) -> None:
        super().__init__()
        self.tokenizer, self._variables, self.max_length = chat.tokenizer, variables, max_length
        self._model, self._engine = model, engine

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._variables,
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        if (longest := max(len(request[2]) for request in requests)) > self.max_length:
            raise ConfigError(f"is {self.max_length}, but an answer has {longest} tokens.", "inference.max_model_len")
        _report_cuts([len(request[1]) + len(request[2]) - 1 > self.max_length for request in requests])
        return log_likelihoods(self._model(), [request[1:] for request in requests], self.max_length)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [self.tok_encode(request.args[0]) for request in requests]
        windows = [
            list(map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)))
            for ids in texts
        ]
        scores = iter(log_likelihoods(self._model(), [pair for pairs in windows for pair in pairs], self.max_length))
        return [sum(score for score, _ in islice(scores, len(pairs))) for pairs in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        params = [self._sampling(request.args[1], seed) for seed, request in enumerate(requests)]
        whole = [self.tok_encode(request.args[0]) for request in requests]
        prompts = [ids[(limits.max_tokens or 0) - self.max_length :] for ids, limits in zip(whole, params, strict=True)]
        _report_cuts([len(prompt) < len(ids) for prompt, ids in zip(prompts, whole, strict=True)])
        # Decoded here, since the engine's own text leaves out a character that was cut off, and the harness's does not.
        engine = self._engine()
        decode = partial(engine.preprocessor.decode, skip_special_tokens=True)
        texts = [decode(result.outputs[0].token_ids) for result in engine.generate(prompts, params)]
        stops = (list(sampling.stop) for sampling in params)
        return [postprocess_generated_text(text, stop, None) for text, stop in zip(texts, stops, strict=True)]

    def _sampling(self, given: dict[str, Any], seed: int) -> SamplingParams:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given))
        stops, count, samples = settings.pop("until"), settings.pop("max_gen_toks"), settings.pop("do_sample")
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if unknown := sorted(set(settings) - set(_SAMPLING_KEYS)):
            raise ConfigError(f"has a task that generates with {unknown[0]}, which elm lacks.", "eval.tasks")
        if count >= self.max_length:
            raise ConfigError(f"is {self.max_length}, but a task generates {count} tokens.", "inference.max_model_len")
        return SamplingParams(
            **(settings if samples else settings | {"temperature": 0}),
            max_tokens=count,
            stop=[stop for stop in stops if stop],
            stop_token_ids=[self.eot_token_id],
            seed=seed,
        )


def _report_cuts(cut: list[bool]) -> None:
    if any(cut):
        warn(f"{sum(cut):,} of {len(cut):,} prompts lose their start, to fit inference.max_model_len.")
