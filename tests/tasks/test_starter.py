import pytest

import elm
from elm.cli.commands.init import starter_config
from elm.tasks import tasks


@pytest.mark.parametrize("task", tasks())
def test_each_task_has_a_starter_that_validates(task, tmp_path):
    (tmp_path / "sft.yaml").write_text(starter_config("my: model #1", tasks()[task], "sft.yaml"))
    config = elm.load_config(tmp_path / "sft.yaml")
    assert (config.model.name_or_path, config.model.task) == ("my: model #1", task)
    assert (config.trainer.trainer_type == "classification") == (
        task in ("sequence-classification", "image-classification")
    )
