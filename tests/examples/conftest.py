"""The examples run as they are written. A folder wins over a hub id, so tiny models stand in under the real names."""

from pathlib import Path

import pytest

from tests.checkpoints import write_llama
from tests.encoders import write_stand_ins
from tests.pictures import noise, write_vision_model, write_vit

ROOT = Path(__file__).parent.parent.parent
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    names = [CHAT_MODEL, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct", "MODEL", "SMALLER"]
    for seed, name in enumerate(names):
        write_llama(folder / name, seed, max_position_embeddings=1024)
        (folder / name / "generation_config.json").write_text('{"max_new_tokens": 8}')
    vision = write_vision_model(folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    (vision / "generation_config.json").write_text('{"max_new_tokens": 8}')
    write_vit(folder / "google/vit-base-patch16-224")
    noise(20, 12).save(folder / "photo.jpg")
    write_stand_ins(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def a_laptop():
    import jax

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        yield
