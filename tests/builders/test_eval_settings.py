import pytest

from elm.builders.evaluation import check_task_settings
from elm.config.schema.eval import EvalConfig
from elm.errors import ConfigError
from elm.tasks import tasks


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tasks": ("gsm8k", "wer")}, "has gsm8k"), ({"max_length": 64}, "max_length"), ({"num_fewshot": 0}, "fewshot")],
)
def test_a_setting_that_the_task_does_not_read_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        check_task_settings(EvalConfig(**settings), tasks()["speech-to-text"])
