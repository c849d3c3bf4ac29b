import json

import jax
import numpy as np
import pytest

import elm
from elm.train.learner import Learner
from elm.train.objectives.sft import Sft
from tests.checkpoints import write_llama
from tests.reference import llama_logits, log_softmax
from tests.training_runs import IDS, logged, model_of, run_config, tensors, train

UNEVEN = [{"prompt": "Short?", "completion": "1"}, {"prompt": "Long?", "completion": "1 2 3 4 5 " * 8}]


def test_the_loss_is_the_mean_over_all_trained_tokens_however_the_rows_are_cut(one_device, llama, chats, tmp_path):
    tokenizer, scores = elm.build_tokenizer(str(llama)), []
    for row in UNEVEN:
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(turns, return_dict=False)[:-1]
        table = log_softmax(llama_logits(llama, ids))
        scores += [table[at - 1, ids[at]] for at in range(start, len(ids))]
    norms = []
    for rows, passes, packing in [(2, 1, False), (1, 2, False), (2, 1, True)]:
        out = tmp_path / f"{rows}{packing}"
        cut = f"trainer={{total_batch_size: {rows}, gradient_accumulation_steps: {passes}, packing: {packing}}}"
        elm.build_trainer(run_config(llama, chats, out, cut), train_dataset=UNEVEN).train()
        assert logged(out)[0] == pytest.approx(-np.mean(scores), abs=1e-5)
        norms.append(logged(out, "grad_norm"))
    np.testing.assert_allclose(norms[1:], [norms[0]] * 2, rtol=1e-4)


def test_a_run_leaves_what_the_manual_says(one_device, chats, tmp_path):
    tied = write_llama(tmp_path / "tied", tie_word_embeddings=True)
    (tied / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    overrides = "data.eval=0.25", "trainer={evaluation_steps: 3, save_steps: 1, warmup_steps: 2, scheduler: linear}"
    trainer = elm.build_trainer(run_config(tied, chats, out := tmp_path / "run", *overrides, "inference.api_key=hush"))
    result = trainer.train()
    assert logged(out, "step") == [0, 1, 2, 3, 4]
    assert logged(out, "learning_rate") == pytest.approx([0, 1.5e-3, 3e-3, 1.5e-3])
    assert logged(out, "eval_loss")[2:] == [result.eval_loss]  # After those of steps 0 and 3.
    assert sorted(step.name for step in (out / "checkpoints").iterdir()) == ["3", "4"]
    assert json.loads((out / "model/generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert (out / "report.html").is_file()
    assert not any(b"hush" in file.read_bytes() for file in out.iterdir() if file.is_file())
    assert elm.load_config(out / "config.yaml").loader.param_dtype == "fp32"
    np.testing.assert_allclose(trainer.model(IDS).logits, [llama_logits(out / "model", ids) for ids in IDS], atol=1e-4)


@pytest.mark.parametrize(
    "setting", ["trainer.optimizer=adafactor", "trainer.optimizer=lion", "trainer.optimizer=muon", "loader.dtype=bf16"]
)
def test_it_learns(one_device, llama, chats, tmp_path, setting):
    losses = logged(train(llama, chats, tmp_path, setting, "trainer.max_training_steps=20", "trainer.weight_decay=0.1"))
    assert losses[-1] < 0.6 * losses[0]


def test_recomputation_changes_nothing(one_device, llama, chats, tmp_path):
    runs = [train(llama, chats, tmp_path / on, f"trainer.gradient_checkpointing={on}") for on in ("true", "false")]
    np.testing.assert_allclose(*map(logged, runs), rtol=1e-6)


def test_fp16_skips_overflowing_steps_until_its_scale_fits(one_device, llama, chats, tmp_path):
    config = run_config(llama, chats, tmp_path, "loader.dtype=fp16")
    learner = Learner(elm.build_trainer(config).model, Sft(), config.trainer)
    learner.start()
    learner.state = learner.state._replace(loss_scale=jax.tree.map(lambda x: x * 256, learner.state.loss_scale))
    batch = {"input_ids": IDS, "positions": np.indices(IDS.shape)[1], "segment_ids": IDS * 0 + 1}
    steps = [jax.device_get(learner.train(batch | {"trained": batch["positions"] > 0}, n, 1e-2)) for n in range(16)]
    assert not np.isfinite(steps[0]["grad_norm"])
    assert (steps[1]["loss"], steps[1]["loss_scale"]) == (steps[0]["loss"], 2**23)
    assert steps[-1]["loss"] < 0.5 * steps[0]["loss"]


@pytest.mark.slow
def test_small_updates_to_bf16_weights_are_not_rounded_away(one_device, llama, chats, tmp_path):
    def movement(dtype):
        start = model_of(llama, f"loader.param_dtype={dtype}").head.weight.get_value().astype(np.float32)
        out = train(llama, chats, tmp_path / dtype, f"loader.param_dtype={dtype}", *slowly)
        return (tensors(out / "model")["lm_head.weight"].astype(np.float32) - np.asarray(start)).ravel()

    slowly = "trainer.learning_rate=1e-5", "trainer.max_training_steps=10", "trainer.scheduler=constant"
    exact, rounded = movement("fp32"), movement("bf16")
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)


def test_wandb_records_the_run_offline(one_device, llama, chats, tmp_path):
    train(llama, chats, tmp_path, "trainer.use_wandb=true", "inference.api_key=hush")
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    content = record.read_bytes()
    assert all(repr(loss).encode() in content for loss in logged(tmp_path))
    assert b"learning_rate" in content
    assert b"hush" not in content


def test_the_export_stops_at_the_end_of_turn_token_that_was_trained(one_device, chats, tmp_path):
    settings = write_llama(tmp_path / "base", eos_token_id=0) / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": "<|endoftext|>"}))
    out = train(settings.parent, chats, tmp_path / "run")
    assert json.loads((out / "model/generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_a_run_too_short_to_learn_draws_a_warning(llama, chats, tmp_path, capsys):
    settings = "trainer={max_training_steps: null, total_batch_size: 8, warmup_steps: 3}"
    elm.build_trainer(run_config(llama, chats, tmp_path, settings))
    warnings = capsys.readouterr().err
    assert "only 1 step," in warnings and "before it reaches its rate" in warnings
    elm.build_trainer(run_config(llama, chats, tmp_path, settings, "trainer.num_train_epochs=5"))
    assert "warning" not in capsys.readouterr().err
