"""Rows for post-training, and their token ids as transformers' own template call gives them."""

import numpy as np

import elm
from elm.builders.auxiliary import AuxiliaryLoader
from elm.builders.mesh import start_backend
from elm.builders.training import resolve_training
from tests.training_runs import run_config

PAIRS = [
    {"prompt": "Short?", "chosen": "yes", "rejected": "no, not at all"},
    {"prompt": "A longer question?", "chosen": "1 2 3 4 5 " * 3, "rejected": "7"},
    {"prompt": "Why?", "chosen": "because", "rejected": "just so"},
    {"prompt": "And then?", "chosen": "the end", "rejected": "more"},
]
VERDICTS = [
    {"prompt": row["prompt"], "completion": row["chosen"], "label": label}
    for row, label in zip(PAIRS, [True, False, True, True], strict=True)
]
REPLIES = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


def train_plan(model, rows, out, trainer, *overrides, eval_rows=None):
    """Of a run that takes four rows a step, in their order."""
    base = "trainer={total_batch_size: 4, shuffle_train_dataset: false, max_training_steps: 1}"
    config = run_config(model, "unused", out, base, f"trainer={{{trainer}}}", *overrides)
    start_backend(config.sharding)
    return resolve_training(config, rows, eval_rows)


def auxiliary_of(plan, policy):
    return AuxiliaryLoader(plan.auxiliary, plan.config, plan.inputs.rollout_engine).load(policy)


def encoded(model, rows, field):
    """For each row, the ids of the prompt and those of the reply up to its end-of-turn token."""
    tokenizer, result = elm.build_tokenizer(str(model)), []
    for row in rows:
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[field]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
        rest = tokenizer.apply_chat_template(turns, return_dict=False)[len(prompt) :]
        result.append((prompt, rest[: rest.index(tokenizer.eos_token_id) + 1]))
    return result


def learnable(count, seed):
    """Digits are preferred to letters."""
    random = np.random.default_rng(seed)

    def text(alphabet):
        return "".join(random.choice(list(alphabet), 6))

    return [{"prompt": text("?!.,"), "chosen": text("01234"), "rejected": text("VWXYZ")} for _ in range(count)]
