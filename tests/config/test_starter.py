from typing import get_args

import pytest

from elm.config.schema.model import Task
from elm.config.starter import starter_config


@pytest.mark.parametrize("task", get_args(Task))
def test_each_task_has_a_starter_that_validates(load, task):
    config = load(starter_config("my: model #1", task, "sft.yaml"))
    assert (config.model.name_or_path, config.model.task) == ("my: model #1", task)
    assert (config.trainer.trainer_type == "classification") == (
        task in ("sequence-classification", "image-classification")
    )
