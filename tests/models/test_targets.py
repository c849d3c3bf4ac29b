import pytest

import elm
from elm.models.lora import adapted_parts
from tests.families import write_config
from tests.training_runs import trainable_plan


def adapted(folder, lora, *more):
    plan, trainer = trainable_plan(folder, f"trainer.lora={lora}", *more)
    return {path for part in adapted_parts(plan.abstract(trainer.lora)) for path in part.paths}


def test_a_regular_expression_takes_whole_paths_and_frozen_layers_get_nothing(llama):
    assert adapted(llama, r"{target_modules: '.*1\.mlp\.up.*|lm_head'}") == {"model.layers.1.mlp.up_proj", "lm_head"}
    frozen = r"trainer.frozen='layers\.1\.'"
    assert adapted(llama, "{target_modules: [q_proj]}", frozen) == {"model.layers.0.self_attn.q_proj"}


def test_a_name_means_plain_layers_where_there_are_any(tmp_path):
    folder = write_config(tmp_path, "deepseek_v3")
    assert not any(".experts." in path for path in adapted(folder, "{target_modules: [down_proj]}"))
    assert all(".experts." in path for path in adapted(folder, "{target_modules: [experts.down_proj]}"))


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ("{target_modules: '[qv]_proj'}", "matches no whole path"),
        ("{target_modules: [w1]}", "w1 but not .*w3. PEFT adapts them as one"),
        (r"{target_modules: '.*experts\.0\.w2'}", "0.w2 but not .*1.w2"),
        ("{target_modules: all-linear, use_dora: true}", "use_dora.*not apply to experts"),
        ("{modules_to_save: [embedding]}", "names embedding.*model.embed_tokens"),
        ("{modules_to_save: [experts]}", "only through target_modules"),
        ("{modules_to_save: [self_attn]}", "no layer left"),
    ],
)
def test_what_peft_could_not_load_is_refused(tmp_path, lora, cause):
    with pytest.raises(elm.ConfigError, match=cause):
        adapted(write_config(tmp_path, "mixtral"), lora)
