import json
import subprocess
import sys
from dataclasses import FrozenInstanceError

import pytest

import elm
from elm.builders.inference import resolve_inference
from elm.builders.training import resolve_training
from elm.cli import main
from elm.console import notice_once
from elm.errors import ConfigError
from elm.parallel.hardware import Hardware, assuming
from elm.plan.preflight import preflight
from tests.checkpoints import LLAMA, write_llama
from tests.conftest import ONE_DEVICE
from tests.families import write_config
from tests.tokenizer import write_tokenizer
from tests.training_runs import run_config, tensors

LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
CARD = Hardware("gpu", 80 * 10**9)


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | LLAMA_70B))
    return str(tmp_path)


def test_a_plan_needs_no_weights_and_counts_what_a_run_would_hold(llama, tmp_path):
    (write_llama(tmp_path / "bare") / "model.safetensors").unlink()
    rows = [{"prompt": "Hi", "completion": "Hello"}, {"prompt": "x " * 300, "completion": "lost"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    facts = preflight(run_config(tmp_path / "bare", tmp_path / "rows.json", tmp_path / "run"))
    assert facts["parameters"] == sum(weight.size for weight in tensors(llama).values())
    assert (facts["task"], facts["mesh"]["fsdp"], facts["method"], facts["fits"]) == ("causal-lm", 8, "compiled", True)
    assert facts["memory"]["weights"] == pytest.approx(4 * facts["parameters"] / 8, rel=0.03)
    assert facts["memory"]["optimizer"] == 2 * facts["memory"]["weights"]
    assert (facts["steps"], facts["data"]["dropped"]) == (4, 1)
    assert [run["text"] for run in facts["sample"] if run["trained"]] == ["Hello<|im_end|>"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "changes", "most"),
    [
        ("phi3", {"num_attention_heads": 2, "rope_scaling": None, "max_position_embeddings": 128}, 1.05),
        ("mixtral", {"num_attention_heads": 2}, 1.5),
        ("qwen3_5_text", {"head_dim": 16, "linear_value_head_dim": 16}, 1.05),
    ],
)
@pytest.mark.exhaustive_except("phi3-changes0-1.05")
def test_the_cpu_kernels_count_their_arithmetic(chats, tmp_path, one_device, family, changes, most):
    facts = preflight(run_config(write_config(tmp_path / "model", family, **changes), chats, tmp_path / "run"))
    # The model's count comes from its sizes. The step adds recomputed scores and the padding of experts' tiles.
    assert 1 <= facts["flops"] / facts["model_flops"] < most


def test_a_draft_model_counts_with_its_pool(llama, one_device):
    alone = elm.load_config(str(llama), "inference.num_pages=8")
    both = elm.load_config(alone, f"inference.speculation.draft_model={llama}")
    alone, both = preflight(alone)["memory"], preflight(both)["memory"]
    assert (both["weights"], both["kv_pool"]) == (2 * alone["weights"], 2 * alone["kv_pool"])


@pytest.mark.slow
def test_a_70b_model_is_planned_for_64_cards(large):
    command = [sys.executable, "-m", "elm", "plan", large, "trainer.total_batch_size=64", "sharding=auto"]
    result = subprocess.run(
        [*command, "--devices", "64xH100", "--estimate", "--json"], env=ONE_DEVICE, capture_output=True, check=True
    )
    facts = json.loads(result.stdout)
    assert facts["parameters"] == 70_553_706_496  # As its model card says.
    assert (facts["fits"], facts["method"]) == (True, "estimated")
    assert facts["memory"]["optimizer"] < 0.25 * facts["device_bytes"] * 2


def test_weights_that_nearly_fill_a_card_are_planned_with_their_pool(large, one_device):
    config = elm.load_config(large, "loader.param_dtype=bf16", "inference.num_pages=4096", "inference.page_size=16")
    with assuming(Hardware("gpu", 146 * 10**9)):  # The weights take 97%.
        facts = preflight(config)
    assert facts["memory"]["kv_pool"] == 4096 * 16 * (80 * 2 * 8 * 128 * 2)
    assert not facts["fits"]
    assert "inference.num_pages" in facts["advice"][0]


def test_a_run_that_cannot_fit_stops_early_and_says_what_would(large):
    with assuming(CARD):
        with pytest.raises(elm.ConfigError, match=r"needs about .* GB on each device.*trainer=lora"):
            elm.build_trainer(large)
        facts = preflight(elm.load_config(large, "trainer=lora", "sharding=dp"))
        assert not facts["fits"]
        assert "sharding.axis_dims" in facts["advice"][0]
        assert preflight(elm.load_config(large, "trainer=lora", "sharding=auto"))["fits"]


def test_auto_splits_the_weights_only_when_they_need_it(large, llama):
    with assuming(CARD):
        assert preflight(elm.load_config(str(llama), "sharding=auto"))["mesh"]["dp"] == 8
        facts = preflight(elm.load_config(large, "sharding=auto"))
    assert (facts["mesh"]["tp"], facts["mesh"]["fsdp"], facts["fits"]) == (4, 1, True)
    assert facts["memory"]["kv_pool"] > 0


def test_a_plan_for_grpo_counts_the_pool_of_its_rollouts(large):
    settings = "trainer={trainer_type: grpo, lora: {rank: 4}, max_length: 512, rewards: [{length: 9}]}"
    with assuming(CARD):
        facts = preflight(elm.load_config(large, settings, "sharding=tp"))
    # 256 sequences; keys and values in 80 layers, for one head of 128 on each device, in bf16.
    assert facts["memory"]["kv_pool"] == 256 * 512 * 2 * 80 * 128 * 2


def test_a_plan_for_grpo_counts_the_engines_bf16_copy_of_fp32_weights(llama, one_device):
    settings = "trainer={trainer_type: grpo, max_length: 512, rewards: [{length: 9}]}", "loader.dtype=bf16"
    facts = preflight(elm.load_config(str(llama), *settings))
    assert facts["memory"]["weights"] == (4 + 2) * facts["parameters"]


def test_a_reward_model_has_one_logit_in_a_plan_without_data(llama):
    config = elm.load_config(str(llama), "trainer.trainer_type=reward")
    assert resolve_training(config, dry_run=True).model.description.labels == ("reward",)


def test_a_plan_refuses_what_training_would(llama, chats, tmp_path):
    teacher = f"teacher_model.name_or_path={write_llama(tmp_path / 'wide', vocab_size=384)}"
    with pytest.raises(elm.ConfigError, match="a vocabulary of 384 tokens"):
        preflight(run_config(llama, chats, tmp_path / "run", "trainer.trainer_type=distillation", teacher))


def test_auto_makes_room_for_a_large_teacher(large, llama):
    settings = "trainer={trainer_type: distillation, max_length: 128}", f"teacher_model.name_or_path={large}"
    with assuming(CARD):
        facts = preflight(elm.load_config(str(llama), *settings, "sharding=auto"))
    assert facts["fits"]
    assert facts["memory"]["weights"] > 2 * 70e9 / 8


def test_the_mesh_is_chosen_once_and_only_companions_without_their_own_follow_it(large, llama, capsys):
    notice_once.cache_clear()
    settings = "trainer={trainer_type: distillation, max_length: 128}", f"teacher_model.name_or_path={large}"
    shared = elm.load_config(str(llama), *settings, "sharding=auto")
    with assuming(CARD):
        plan = resolve_training(shared, dry_run=True)
        assert capsys.readouterr().err.count("Chose sharding.axis_dims") == 1
        apart = resolve_training(elm.load_config(shared, "teacher_model.sharding.axis_dims=[1,1,1,8,1]"), dry_run=True)
    assert plan.auxiliary.models["teacher_model"].layout == plan.model.layout
    assert plan.model.layout.mesh.shape["dp"] < apart.model.layout.mesh.shape["dp"]
    assert apart.auxiliary.models["teacher_model"].layout.mesh.shape["tp"] == 8


def test_resolving_joins_no_cluster_and_runs_no_user_code(llama, chats, tmp_path, one_device, monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("It joined the cluster."))
    (tmp_path / "mine.py").write_text("raise RuntimeError('imported')")
    settings = "trainer={trainer_type: grpo, num_generations: 2, max_completion_length: 8}"
    rewards = f"trainer.rewards=[{{function: '{tmp_path}/mine.py:reward'}}]"
    hosts = "sharding.distributed={coordinator_address: '127.0.0.1:1', num_processes: 2, process_id: 0}"
    plan = resolve_training(run_config(llama, chats, tmp_path / "run", settings, rewards, hosts))
    with pytest.raises(FrozenInstanceError):
        plan.config = None
    with pytest.raises(ConfigError, match="RuntimeError: imported"):
        plan.build()


def test_a_draft_model_shares_the_chosen_mesh(large, tmp_path):
    (draft := tmp_path / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": LLAMA_70B["vocab_size"]}))
    write_tokenizer(large)
    with assuming(CARD):
        plan = resolve_inference(elm.load_config(large, "sharding=auto", f"inference.speculation.draft_model={draft}"))
    assert plan.model.layout.mesh.shape["tp"] == 4
    assert plan.engine.draft.layout == plan.model.layout


def test_a_plan_prints_what_was_left_out_and_refuses_a_token_beyond_the_table(tmp_path, one_device, capsys):
    base, data = write_llama(tmp_path / "base"), tmp_path / "a.jsonl"
    tokenizer = elm.build_tokenizer(str(base))
    tokenizer.add_tokens(["<city>"])
    tokenizer.save_pretrained(base)
    (base / "model.safetensors").unlink()
    command = ["plan", str(base), f"data.train={data}", "trainer.trainer_type=kto"]
    data.write_text('{"id": 7, "prompt": "q", "completion": "a", "label": true}')
    assert main(command) == 0
    assert f"left out      {data}, 1 of 1 row: The column 'id' is not used." in capsys.readouterr().out
    data.write_text('{"prompt": "q", "completion": "<city>", "label": true}')
    assert main(command) == 2
    assert "a.jsonl:1: The token '<city>' has the id 320" in capsys.readouterr().err
