import pytest

from elm.errors import ConfigError

BASE = "model_name_or_path: org/a\ndataset_name: org/rows\n"


def test_trls_defaults_are_written_out(converted):
    run = converted(BASE + "use_peft: true\neval_strategy: epoch")
    trainer, lora = run.trainer, run.trainer.lora
    assert (trainer.learning_rate, trainer.scheduler, trainer.num_train_epochs, trainer.packing) == (
        2e-5,
        "linear",
        3,
        False,
    )
    assert (lora.rank, lora.alpha, lora.dropout, lora.target_modules) == (16, 32, 0.05, ("q_proj", "v_proj"))
    assert (run.loader.dtype, run.data.train_on_inputs, run.data.train[0].use_chat_template) == (
        "bf16",
        "conversations",
        False,
    )
    assert (run.data.eval[0].split, trainer.evaluations_per_epoch) == ("test", 1)


@pytest.mark.parametrize(
    ("name", "more", "flag", "expected"),
    [
        ("a.yaml", "", None, ("sft", 2e-5)),
        ("my_kto.yaml", "", None, ("kto", 1e-6)),
        ("after_sft.yaml", "beta: 0.2", None, ("dpo", 1e-6)),
        ("dpo.yaml", "", "reward", ("reward", 1e-4)),
    ],
)
def test_the_objective_is_told_or_the_guess_is_named(converted, name, more, flag, expected):
    run = converted(BASE + more, name=name, trainer_type=flag)
    assert (run.trainer.trainer_type, run.trainer.learning_rate) == expected
    assert (f"taken for {expected[0]}" in run.notes) == (flag is None)


def test_grpo(converted):
    more = "loss_type: grpo\nimportance_sampling_level: sequence\nscale_rewards: false\nmax_prompt_length: 100\n"
    run = converted(BASE + more + "reward_funcs: [a.b, accuracy_reward]\nreward_weights: [2, 0.5]\nuse_vllm: true")
    trainer = run.trainer
    assert (trainer.loss_type, trainer.scale_rewards, trainer.max_length) == ("gspo", "none", 612)
    assert [(each.function, each.weight) for each in trainer.rewards] == [
        ("a:b", 2),
        ("trl.rewards:accuracy_reward", 0.5),
    ]
    assert not run.unsupported


def test_no_limit_and_other_losses(converted):
    run = converted(BASE + "max_length: null\npacking_strategy: wrapped\nrouter_aux_loss_coef: 0.01")
    assert (run.unsupported, run.trainer.max_length) == ({"packing_strategy"}, "auto")
    assert run.trainer.router_aux_loss_coef == 0.01
    with pytest.raises(ConfigError, match="loss_type is a loss that elm's dpo lacks"):
        converted(BASE + "loss_type: hinge", trainer_type="dpo")
