"""Each kind of evaluation task, with its rows read and checked once for the model and its baseline."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from elm.builders.auxiliary import AuxiliaryLoader, resolve_auxiliary, resolve_rollouts
from elm.builders.baseline import Subject, require_fit, require_same_tokens
from elm.builders.inference import resolve_engine, resolve_generation
from elm.builders.model import ModelPlan, resolve_on_layout, rounds_activations
from elm.builders.rewards import resolve_rewards
from elm.config import AuxiliaryModelConfig, RunConfig, TrainerConfig
from elm.config.schema.eval import METRICS, ROW_COUNTS
from elm.console import counted, notice_once
from elm.data import Batches, load_datasets, perplexity_windows
from elm.data.encoders import PERPLEXITY
from elm.data.loading import evaluation_batches, open_sources
from elm.errors import CheckpointError, ConfigError, DataError
from elm.evaluate import Scores
from elm.evaluate.answers import answer, grade, read_questions, requests_for
from elm.evaluate.likelihood import against, perplexity
from elm.evaluate.objectives import objective_scores
from elm.infer.capacity import longest_request
from elm.provenance import RUN_FILE
from elm.runs.config import config_of
from elm.runs.folder import RunDirectory, run_of_model
from elm.runs.migration import as_run_began
from elm.train.objectives.base import Objective, StepContext

Load = Callable[[ModelPlan], Any]
"""Returns a plan's model. It keeps only the latest."""
Scorer = Callable[[Load], Any]
"""Runs one model. It returns the scores by task, or else what `Scoring.finish` makes them from."""


@dataclass(frozen=True)
class Scoring:
    metric_names: Mapping[str, Collection[str] | None]
    """The metrics that each task will give, where that is known."""
    scorer: Callable[[Subject], Scorer]
    """Checks that a model can be scored, without its weights."""
    finish: Callable[[list[Any]], list[dict[str, Scores]]] = list
    """Takes the outputs of the model's and the baseline's scorers, once both models have left memory."""


def resolve_likelihood(task: str, model: Subject, windows: Batches) -> Scoring:
    """Plan `perplexity` or `kl`. A baseline's divergence is from the model's original too."""
    config, description = model.config, model.plan.description
    if task == "kl" and (config.quantization is None or config.quantization.dtype == "none"):
        raise ConfigError(
            "has kl, which compares a quantized model with its original. "
            "Name the unquantized checkpoint, and set a format, such as quantization=nf4.",
            "eval.tasks",
        )

    def scorer(subject: Subject) -> Scorer:
        if subject is not model:
            require_same_tokens(task, model, subject, windows)
        if task == "perplexity":
            return lambda load: {task: _counted(perplexity(load(subject.plan), windows, model.chat), windows)}
        if subject.plan.description.spec.vocab_size != description.spec.vocab_size:
            raise ConfigError("has another vocabulary size than the model, so kl does not compare.", "eval.baseline")
        original: Any = resolve_on_layout(config.replace(quantization=None), description, subject.plan.layout)
        require_fit(original)
        return lambda load: {
            task: _counted(against(original.build(), windows, model.chat)(load(subject.plan)), windows)
        }

    return Scoring({task: METRICS[task]}, scorer)


def read_windows(model: Subject, size: int) -> Batches:
    config, positions = model.config, model.plan.description.spec.max_positions
    length = None if config.eval.max_length == "auto" else config.eval.max_length
    if length is not None and length > positions:
        raise ConfigError(f"is {length}, but the model has {positions} positions.", "eval.max_length")
    # The columns that only the rewards read are no fields of these rows.
    theirs = {column for reward in config.eval.rewards for column in reward.columns} - set(PERPLEXITY.fields)
    data = config.data.replace(columns={name: at for name, at in config.data.columns.items() if name not in theirs})
    # A fraction is cut as training cuts it, which is at the last position that the model has learned.
    return perplexity_windows(data, model.chat, length, size=size, trainer=_holding_out(config))


def resolve_answers(model: Subject) -> Scoring:
    config, settings = model.config, model.config.eval
    rewards = resolve_rewards(settings.rewards, config, "eval.rewards")
    is_fraction = isinstance(config.data.eval, float)
    sources = open_sources(config.data, "train" if is_fraction else "eval")
    if any(source.weight for source in sources) and not is_fraction:
        raise ConfigError("has weights, but the task rewards answers each row once. Remove them.", "data.eval")
    chosen = _rows_of(_objective_batches(model)[2]) if is_fraction else None
    found = read_questions(sources, chosen, rewards.check_row, settings.system, model.chat.images is not None)
    if not (questions := list(islice(found, settings.limit))):
        raise DataError(f"{sources[0].name} has no rows.")
    read = ", ".join(dict.fromkeys(column for reward in settings.rewards for column in reward.columns))
    notice_once(f"Rewards: {counted(len(questions), 'prompt')} to answer{read and f', checked against {read}'}.")

    def scorer(subject: Subject) -> Scorer:
        engine = resolve_generation(subject.config, subject.plan.abstract())
        for _ in requests_for(questions, engine.preprocessor, settings):  # Each prompt must render and fit.
            pass
        return lambda load: answer(engine.build(load(subject.plan)), questions, settings)

    def finish(answers: list[Any]) -> list[dict[str, Scores]]:
        built, column = rewards.build(), next((one.columns[0] for one in settings.rewards if one.exact_answer), None)
        return [{"rewards": scores} for scores in grade(built, questions, answers, column)]

    names = (rewards.functions[at].name if one.function else one.kinds[0] for at, one in enumerate(settings.rewards))
    parts = [f"reward_{position}_{name}" for position, name in enumerate(names, 1) if len(settings.rewards) > 1]
    return Scoring({"rewards": (*METRICS["rewards"], *parts)}, scorer, finish)


def resolve_harness(model: Subject, tasks: Sequence[str]) -> Scoring:
    from elm.evaluate.harness import Harness, HarnessModel

    harness = Harness(tasks, model.config.eval)

    def scorer(subject: Subject) -> Scorer:
        config, plan, chat = subject
        if config.eval.apply_chat_template and not chat.tokenizer.chat_template:
            raise ConfigError(
                "is set, but the tokenizer has none. Set model.chat_template.", "eval.apply_chat_template"
            )
        length = longest_request(config.inference, plan.description.spec)

        def score(load: Load) -> dict[str, Scores]:
            engine = cache(lambda: resolve_generation(config, load(plan)).build(load(plan)))
            return harness.run(
                HarnessModel(chat, config.model.chat_template_kwargs, length, partial(load, plan), engine)
            )

        return score

    return Scoring(harness.metric_names, scorer)


def resolve_task_metrics(model: Subject) -> Scoring:
    """Plan the metrics of a model that is no language model. A baseline tokenizes the rows in its own way."""
    task, trainer = model.plan.description.task, _holding_out(model.config)
    name = str(task.metrics_name)

    def read(subject: Subject) -> Batches:
        config, description = subject.config, subject.plan.description
        encoder, length = task.eval_encoder(config, description), longest_request(config.inference, description.spec)
        return evaluation_batches(config.data, subject.chat, encoder, length, trainer)

    ours = read(model)

    def scorer(subject: Subject) -> Scorer:
        config, plan, chat = subject
        engine, batches = resolve_engine(config, plan.abstract()), ours if subject is model else read(subject)
        if subject is not model and _rows_of(batches) != _rows_of(ours):
            raise ConfigError("would leave out other rows of data.eval than the model does.", "eval.baseline")
        measure = task.scorer(plan.description, chat, batches)

        def score(load: Load) -> dict[str, Scores]:
            found = measure(engine.build(load(plan)))
            return {name: _counted(found if isinstance(found, Scores) else Scores(found), batches)}

        return score

    return Scoring({name: task.metric_names(model.plan.description, ours)}, scorer)


def resolve_objective(model: Subject) -> Scoring:
    """Plan the metrics that an objective such as DPO logs. A baseline has the same reference model."""
    config, objective, batches = _objective_batches(model)
    kind, trainer = config.trainer.trainer_type, config.trainer
    trainer = trainer.replace(max_length=batches.max_length, gradient_checkpointing=False)
    reference, recorded = _reference(config) if "reference" in objective.needs else (None, None)
    config = config.replace(trainer=trainer, reference_model=reference)

    def scorer(subject: Subject) -> Scorer:
        run = config
        if subject is not model:
            require_same_tokens(kind, model, subject, batches)
            run = subject.config.replace(trainer=trainer, reference_model=reference)
        policy = replace(subject.plan, int8_activations=rounds_activations(run, training=True))
        rollouts = resolve_rollouts(run, policy) if "rollout" in objective.needs else None
        plan = resolve_auxiliary(run, objective, policy)
        auxiliary = AuxiliaryLoader(plan, run, rollouts)

        def score(load: Load) -> dict[str, Scores]:
            if reference and recorded and plan.models["reference_model"].fingerprint() != recorded:
                raise CheckpointError(
                    f"{reference.name_or_path} has changed since it was the run's reference, so the scores would not "
                    "be the run's. Name a reference_model to compare with."
                )
            loaded = load(policy)
            context = StepContext(loaded, auxiliary.load(loaded), trainer, numbers_examples=True)
            return {kind: _counted(objective_scores(objective, context, batches, model.chat), batches)}

        return score

    # Which of these GRPO logs depends on its settings, and it adds one for each of several rewards.
    return Scoring({kind: None if kind == "grpo" else METRICS[kind]}, scorer)


def _objective_batches(model: Subject) -> tuple[RunConfig, Objective, Batches]:
    """Return the config as training would complete it, with its objective and the batches that it would evaluate."""
    config, description = _as_trained(model.config), model.plan.description
    trainer, data = config.trainer, config.data
    if not isinstance(data.eval, float):  # A length that was chosen for other rows must not cut these.
        trainer = trainer.replace(max_length=model.config.trainer.max_length)
        data = data.replace(train=data.eval)
    objective = description.task.objective(config, description)
    size = objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
    batches = load_datasets(data, trainer, model.chat, objective.encoder, size=size).eval
    assert batches is not None
    return config, objective, batches


def _holding_out(config: RunConfig) -> TrainerConfig | None:
    """Return the settings with which training would hold out `data.eval`, if that is a fraction."""
    return _as_trained(config).trainer if isinstance(config.data.eval, float) else None


def _rows_of(batches: Batches) -> set[tuple[int, int]]:
    return {(source, row) for source, row, _ in batches.origins().tolist()}


def _counted(scores: Scores, batches: Batches) -> Scores:
    """Add the numbers of rows that were cut or dropped, if there are any."""
    return scores.adding(**{name: count for name in ROW_COUNTS if (count := getattr(batches.summary, name))})


def _reference(config: RunConfig) -> tuple[AuxiliaryModelConfig, str | None]:
    """Return the reference model of the config's run or of the run that made the model, and its stored fingerprint.

    Without such a run, the model is its own reference.
    """
    if config.reference_model is not None:
        return config.reference_model, None
    model = config.model
    runs = Path(config.trainer.save_directory), run_of_model(model)
    stored = (as_run_began(config_of(run)) for run in runs if run and (run / RUN_FILE).is_file())
    began = next((other for other in stored if other.trainer.trainer_type == config.trainer.trainer_type), config)
    identity = {} if began is config else RunDirectory(Path(began.trainer.save_directory)).identity
    if began.reference_model is not None:
        return began.reference_model, identity.get("reference_model.fingerprint")
    start, recorded = began.model, identity.get("model.fingerprint")
    if start.adapter is not None and not began.trainer.conventions.reference_has_adapter:
        start, recorded = start.replace(adapter=None), None
    return AuxiliaryModelConfig(**dict(start), quantization=began.quantization), recorded


def _as_trained(config: RunConfig) -> RunConfig:
    from elm.builders.training import describe_for_training  # It imports the trainer and Orbax, which take a second.

    return describe_for_training(config)[0]
