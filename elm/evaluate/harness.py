"""Running the tasks of lm-evaluation-harness on an elm model."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import islice, product
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from elm.config import EvalConfig
from elm.config.validation import suggestion
from elm.console import warn
from elm.data import Chat
from elm.errors import ConfigError, DataError
from elm.evaluate import Metrics, Sample, Scores
from elm.evaluate.likelihood import log_likelihoods
from elm.infer.engine import Engine
from elm.infer.sampling.params import SamplingParams
from elm.models.transformer import CausalLM
from elm.process import environment_variable

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Harness:
    """Some tasks of the harness. Creating it finds them and loads their data."""

    def __init__(self, names: Sequence[str], config: EvalConfig) -> None:
        self._names, self._config = list(names), config
        with _isolated():
            self._manager = _find_tasks(names, config.include_path)
            loaded = self._manager.load(self._names)
        self._members = {
            name: [task.task_name for task in group.get_all_tasks()] for name, group in loaded["groups"].items()
        }
        self._kinds = {name: task.OUTPUT_TYPE for name, task in loaded["tasks"].items()}
        self.metric_names = {name: _metric_names(task) for name, task in loaded["tasks"].items()}
        """The metrics of each task and group, or None where the task's own code decides them."""
        for name, group in loaded["groups"].items():
            inner = [self.metric_names[task] for task in self._members[name]]
            kept = {f"{entry.metric}{end}" for entry in group.aggregate_metric_list or () for end in ("", "_stderr")}
            found = {metric for metrics in inner for metric in metrics or () if metric.partition(",")[0] in kept}
            self.metric_names[name] = None if None in inner else sorted(found)

    def run(self, model: LM) -> dict[str, Scores]:
        with _isolated():
            report: Any = simple_evaluate(
                model,
                tasks=self._names,
                task_manager=self._manager,
                num_fewshot=self._config.num_fewshot,
                limit=self._config.limit,
                apply_chat_template=self._config.apply_chat_template,
                log_samples=True,
                bootstrap_iters=1000,
                torch_random_seed=None,  # Any other value imports PyTorch.
            )
        order = dict.fromkeys([*self._names, *report["results"]])
        found = ((name, _metrics(report["results"].get(name, {}))) for name in order)
        return {name: Scores(metrics, self._samples(name, report["samples"])) for name, metrics in found if metrics}

    def _samples(self, task: str, logged: dict[str, list[dict[str, Any]]]) -> list[Sample]:
        """Join a question's entries, of which the harness logs one for each filter."""
        groups = [name for name, members in self._members.items() if task in members]
        samples: dict[int, Sample] = {}
        for entry in logged.get(task, ()):
            texts = _texts(entry, self._kinds[task]) | ({"groups": groups} if groups else {})
            scores = samples.setdefault(entry["doc_id"], texts | {"scores": {}})["scores"]
            for metric in entry["metrics"]:
                scores |= _sample_scores(f"{metric},{entry['filter']}".removesuffix(",none"), entry[metric])
        return list(samples.values())


def _metric_names(task: Any) -> list[str] | None:
    if task.config.process_results is not None or type(task).process_results is not ConfigurableTask.process_results:
        return None
    filters = [entry["name"] for entry in task.config.filter_list or ()] or ["none"]
    names = product(task.aggregation(), ("", "_stderr"), filters)
    return [f"{metric}{end},{name}".removesuffix(",none") for metric, end, name in names]


def _texts(entry: dict[str, Any], kind: str) -> Sample:
    arguments, target = entry["arguments"], entry["target"]
    if kind == "generate_until":
        return {"prompt": arguments[0][0], "answer": entry["resps"][0][0], "reference": target}
    if kind != "multiple_choice":
        return {"prompt": "" if kind == "loglikelihood_rolling" else arguments[0][0], "reference": target}
    # Where the contexts differ, as in WinoGrande, they are the choices. Those without one are for acc_mutual_info.
    options = [pair for pair in arguments if pair[0] or not arguments[0][0]]
    is_shared = len({context for context, _ in options}) == 1
    texts = [continuation if is_shared else context + continuation for context, continuation in options]
    best = np.argmax([answers[0][0] for answers in entry["resps"][: len(options)]])
    reference = texts[target] if isinstance(target, int) and 0 <= target < len(texts) else target
    return {"prompt": options[0][0] if is_shared else "", "answer": texts[best], "reference": reference}


def _sample_scores(name: str, value: Any) -> Metrics:
    """Return what a question adds to a metric, under the names from which `comparison` computes it again."""
    if name == "perplexity":
        return {"loss": -value}
    if name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        return {"loss": -value[0], "words" if name == "word_perplexity" else "bytes": value[1]}
    if name in ("f1", "mcc") and isinstance(value, tuple | list):
        expected, found = (int(label == 1) for label in value)
        return {"right": expected * found, "expected": expected, "found": found}
    return {name: float(value)} if isinstance(value, Real | np.bool_) else {}


@contextmanager
def _isolated() -> Iterator[None]:
    """Seed the global generators as the harness does, since a task may shuffle as it loads, and restore them after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        # The harness would fork to bootstrap its standard errors, which can deadlock a process with JAX's threads.
        # It also prints some of its progress.
        with environment_variable("DISABLE_MULTIPROC", "1"), redirect_stdout(sys.stderr):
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
        hint = suggestion(unknown[0], ["perplexity", "rewards", *manager.all_tasks], 0.7)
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
