from pathlib import Path

import pytest

from elm.config.pipeline import read_pipeline
from elm.load import compose_run
from elm.pipeline.lineage import lineage
from elm.pipeline.settings import named_settings, settings_of
from tests.pipelines import STAGES, write_project


@pytest.fixture(autouse=True)
def project(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path, llama))


def stages(*overrides):
    return read_pipeline(compose_run("p.yaml", overrides)).stages


def settings(name, *overrides):
    stage = stages(*overrides)[list(STAGES).index(name)]
    return settings_of(stage, stage.config())


def test_each_part_of_a_json_schema_counts_and_so_does_its_order():
    properties = ["{retries: {type: string}}", "{retries: {type: integer}}", "{a: {}, b: {}}", "{b: {}, a: {}}"]
    seen = [settings("drafts", f"stages.drafts.generate.json_schema.properties={one}") for one in properties]
    assert all(seen.count(one) == 1 for one in seen)


def test_a_users_own_key_counts_though_it_has_the_name_of_a_free_setting():
    assert settings("drafts", "model.chat_template_kwargs.retries=1") != settings("drafts")


def test_generation_ignores_the_data_settings_of_training():
    assert settings("drafts", "data.train_on_inputs=true") == settings("drafts")


def test_a_filter_depends_on_the_model_only_if_a_reward_reads_its_tokens():
    assert "model.name_or_path" not in settings("kept")
    Path("reward.py").write_text("def reward(completion_ids, **_):\n    return list(map(len, completion_ids))\n")
    assert "model.name_or_path" in settings("kept")


def test_a_gate_counts_where_it_chooses_between_the_perplexity_and_the_objective():
    def gate(*overrides):
        return settings("gate", "stages.gate.model.name_or_path=${stage:dpo}", *overrides)

    assert gate("stages.gate.eval.require.dpo.accuracy='> 0.5'") != gate()
    assert gate("stages.gate.eval.require.perplexity.perplexity='< 9'") == gate()


def test_the_lineage_has_the_rank_and_no_prompts():
    formats = "prompt_format: 'A {instruction}', no_input_format: 'B {instruction}'"
    source = f"stages.sft.data.train={{path: chats.jsonl, {formats}}}"
    sft = stages(source, "stages.sft.trainer.lora.rank=16")[2]
    text = lineage(sft, [sft], {"sft": named_settings(sft, sft.config(), Path("runs/p"))}, {})
    assert "trainer.lora.rank: 16" in text and "trainer.lora:" not in text and "{instruction}" not in text
