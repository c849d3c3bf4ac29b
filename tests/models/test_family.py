import inspect
import re
from collections import Counter
from pathlib import Path

import elm
from elm.models.family import families
from tests.tiny_configs import DECODERS, ENCODERS, HEADLESS, SEQ2SEQ, SPEECH, WRAPPED


def test_every_family_has_a_tiny_config_for_the_peer_tests():
    tested = {name.partition("-")[0] for name in DECODERS | HEADLESS | SEQ2SEQ | SPEECH | WRAPPED} | ENCODERS.keys()
    tested |= {"vit", "clip", "siglip"}  # In peers/test_image_models.py.
    assert tested == {name for name, family in families().items() if family.architecture.__module__.startswith("elm.")}


def test_the_core_names_no_family():
    names = re.compile(rf"\b({'|'.join(families().keys() - {'clip'})})\b")  # That is a verb too.
    core = [path for name in ("layers", "ops", "infer", "train") for path in Path(elm.__path__[0], name).rglob("*.py")]
    assert core
    assert [path for path in core if names.search(path.read_text())] == []


def test_a_family_takes_at_most_100_lines():
    counts = Counter(Path(inspect.getfile(family.architecture)) for family in families().values())
    assert [path.name for path, count in counts.items() if len(path.read_text().splitlines()) > 100 * count] == []
