import pytest

import elm
from elm.config.document import parse_key
from elm.config.other_tools import ADVICE
from elm.config.schema.run import RunConfig
from elm.config.shapes import Shape


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("trainer.max_steps=5", "In elm it is trainer.max_training_steps."),
        ("trainer.output_dir=out", "In elm it is trainer.save_directory."),
        ("sequence_len=5", "In elm it is trainer.max_length."),
        ("lora_r=8", "In elm it is trainer.lora.rank."),
        ("trainer.lora.r=8", "In elm it is trainer.lora.rank."),
        ("trainer.per_device_train_batch_size=8", "which counts over all devices."),
        ("lerning_rate=1", "Did you mean trainer.learning_rate?"),
        ("trainer.min_learning_rate=0", "The keys here are trainer_type,"),
        ("trainer.save_strategy=steps", "The keys here are trainer_type,"),
        ("neftune_noise_alpha=5", "The keys here are model,"),
    ],
)
def test_an_unknown_key_gets_its_name_in_elm_and_no_far_guess(setting, advice):
    with pytest.raises(elm.ConfigError) as caught:
        elm.load_config("org/model", setting)
    assert advice in str(caught.value)


def test_the_table_names_real_settings():
    keys = {text.split()[4].rstrip(".,") for text in ADVICE.values() if text.startswith("In elm it is")}
    assert len(keys) > 30
    assert [key for key in keys if not Shape.of(RunConfig).at(parse_key(key)).forms] == []
