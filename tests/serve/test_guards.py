import pytest

from elm.serve.errors import ApiError
from elm.serve.limits import require_model


def test_a_folder_answers_to_the_end_of_its_path_and_a_hub_id_only_to_itself():
    for typed in ("/home/runs/sft/model", "runs/sft/model", "./runs/sft/model/"):
        require_model(typed, "/home/runs/sft/model")
    for typed, served in [("dpo/model", "/runs/sft/model"), ("del", "/runs/sft/model"), ("name", "org/name")]:
        with pytest.raises(ApiError, match="does not exist"):
            require_model(typed, served)
