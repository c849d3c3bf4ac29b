def test_the_environment_other_keys_and_defaults_are_read_by_type(load, monkeypatch):
    monkeypatch.setenv("RATE", "3e-4")
    text = """
trainer:
  weight_decay: ${.learning_rate}
  learning_rate: ${oc.env:RATE}
  save_directory: /runs/${trainer.seed}-${oc.env:UNSET_NAME,x}
eval:
  max_length: ${trainer.max_length}
teacher_model: ${model}
"""
    config = load(text, "trainer.max_length=64")
    assert config.trainer.learning_rate == config.trainer.weight_decay == 3e-4
    assert (config.trainer.save_directory, config.eval.max_length) == ("/runs/42-x", 64)
    assert config.teacher_model.name_or_path == "org/model"


def test_a_error_has_its_line_and_is_named_once(errors):
    (message,) = errors("trainer:\n  seed: ${oc.env:UNSET_NAME}\n  save_steps: ${.seed}").splitlines()
    assert message.startswith("sft.yaml:2: trainer.seed") and "UNSET_NAME" in message


def test_a_cycle_is_refused(errors):
    assert "refers to itself" in errors("trainer:\n  seed: ${.save_steps}\n  save_steps: ${.seed}")


def test_growth_without_bound_is_refused(errors):
    assert "limit of 100,000" in errors("a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(60)))


def test_many_uses_in_one_value_are_refused_before_they_expand(errors):
    assert "limit of 200 uses" in errors("a: x\nb: " + "${a}" * 201)
