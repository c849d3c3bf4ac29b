"""The step of every objective compiles."""

import pytest

from tests.gpu.models import LLAMA

SMALL = LLAMA | {"num_hidden_layers": 1, "hidden_size": 512, "num_attention_heads": 4, "intermediate_size": 1024}
BERT = {"model_type": "bert", "num_hidden_layers": 1}
T5 = {"model_type": "t5", "num_layers": 1}


@pytest.mark.parametrize(
    ("checkpoint", "settings"),
    [
        (SMALL, ["trainer.trainer_type=dpo"]),
        (SMALL, ["trainer.trainer_type=orpo"]),
        (SMALL, ["trainer.trainer_type=kto"]),
        (SMALL, ["trainer.trainer_type=reward"]),
        (SMALL, ["trainer.trainer_type=grpo", "trainer.rewards=[{length: 9}]", "trainer.beta=0.1"]),
        (SMALL, ["trainer.trainer_type=distillation", "teacher_model.name_or_path=${model.name_or_path}"]),
        (T5, []),
    ],
    ids=["dpo", "orpo", "kto", "reward", "grpo", "distillation", "seq2seq"],
)
@pytest.mark.exhaustive_except("dpo")
def test_an_objective_compiles(plan, checkpoint, settings):
    facts = plan(checkpoint, 1, "trainer.max_length=512", *settings)
    assert facts["fits"]
    assert 0.9 < facts["flops"] / facts["model_flops"] < 1.5
