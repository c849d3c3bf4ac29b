"""TRL's settings for GRPO, which Axolotl has under `trl`."""

from elm.convert import reasons
from elm.convert.conversion import Conversion

_SAME = "beta num_generations max_completion_length temperature num_iterations epsilon epsilon_high"
_LOSSES = ("dapo", "grpo", "dr_grpo")
_NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
DEFAULTS = {
    "beta": 0.0,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 1.0,
    "loss_type": "dapo",
    "scale_rewards": "group",
}


def translate_grpo(run: Conversion) -> None:
    """`run` is within the section that holds them."""
    for name in (*_SAME.split(), "mask_truncated_completions"):
        run.copy(name, f"trainer.{name}")
    run.copy("chat_template_kwargs", "model.chat_template_kwargs")
    scale = run.value("scale_rewards")
    scale = ("group" if scale else "none") if isinstance(scale, bool) else run.word("scale_rewards")
    run.put("trainer.scale_rewards", scale, "scale_rewards")
    _translate_loss(run)
    for name, neutral in _NEUTRAL.items():
        if run.number(name) == neutral:
            run.translated(name)
        else:
            run.unsupported(reasons.SAMPLING, name)
    weights = run.items("reward_weights")
    if weights and len(weights) != len(run.words("reward_funcs")):
        run.refuse("reward_weights", "needs one weight for each of reward_funcs, and no reward model beside them.")
    for at, name in enumerate(run.words("reward_funcs")):
        run.put(f"trainer.rewards.{at}.function", _function(run, name), "reward_funcs")
        if weights:
            run.put(f"trainer.rewards.{at}.weight", weights[at].number(""), "reward_weights")


def _translate_loss(run: Conversion) -> None:
    loss, level = run.word("loss_type"), run.word("importance_sampling_level")
    if loss not in _LOSSES:
        run.unsupported("elm's losses are dapo, grpo, dr_grpo and gspo. This run uses dapo.", "loss_type")
        loss = "dapo"
    if level == "sequence" and loss == "grpo":
        loss = "gspo"
    elif level not in ("", "token"):
        run.unsupported("elm has ratios of whole sequences only with loss_type grpo.", "importance_sampling_level")
    run.put("trainer.loss_type", loss, "loss_type", "importance_sampling_level")


def _function(run: Conversion, name: str) -> str:
    module, _, function = name.rpartition(".")
    if "/" in name:
        run.refuse("reward_funcs", "names a model. Take it out, and then give it to elm as reward_model.")
    if not module:
        run.differs("TRL's own reward functions are imported from trl.rewards, so TRL must be installed.")
        return f"trl.rewards:{function}"
    return f"{run.find(module.replace('.', '/') + '.py') or module}:{function}"
