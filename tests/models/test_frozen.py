import pytest

import elm
from elm.train.costs import training_flops_per_token, training_memory
from tests.checkpoints import write_llama
from tests.families import write_config
from tests.training_runs import tensors, train, trainable_plan

FROZEN = r"trainer.frozen='embed_tokens|layers\.0\.|2\.mlp'"


def test_frozen_layers_keep_their_bits_and_the_others_train(one_device, no_read_back, chats, tmp_path):
    base = write_llama(tmp_path / "base", num_hidden_layers=3)
    settings = FROZEN, "trainer.weight_decay=0.5", "trainer.max_training_steps=1"
    before, after = tensors(base), tensors(train(base, chats, tmp_path / "run", *settings) / "model")
    same = {name for name in before if before[name].tobytes() == after[name].tobytes()}
    assert same == {name for name in before if any(part in name for part in ("embed", "layers.0", "2.mlp"))}


def test_frozen_weights_cost_no_moments_and_no_gradients(one_device, llama):
    def costs(*overrides):
        plan, trainer = trainable_plan(llama, "trainer.max_length=1024", *overrides)
        model = plan.abstract()
        return training_memory(model, trainer, plan.layout, 1, False).optimizer, training_flops_per_token(
            model, trainer, 8
        )

    (moments, flops), (fewer_moments, fewer_flops) = costs(), costs("trainer.frozen=0.mlp")
    assert (moments - fewer_moments, flops - fewer_flops) == (8 * 3 * 64 * 128, 2 * 3 * 64 * 128)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("blocks", "matches no weight"), (".", "no weight to train"), ("experts.1", "all of a layer's")],
)
def test_a_useless_pattern_is_refused(tmp_path, pattern, cause):
    with pytest.raises(elm.ConfigError, match=cause):
        trainable_plan(write_config(tmp_path, "mixtral"), f"trainer.frozen={pattern}")
