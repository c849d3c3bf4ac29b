import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
from elm.data import import_transformers

scanned = []
sys.addaudithook(lambda event, arguments: event == "os.scandir" and scanned.append(arguments))
transformers = import_transformers(without_torch=sys.argv[1] == "command")
config = transformers.AutoConfig.for_model("llama")
print(json.dumps([len(scanned), sorted(dir(transformers)), sorted(dir(transformers.models)), config.to_dict()]))
"""


@pytest.mark.slow
def test_a_command_scans_transformers_once_and_again_if_the_entry_is_damaged(tmp_path):
    def run(who):
        environment = os.environ | {"ELM_CACHE": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, who], env=environment))

    folders, *expected = run("library")
    assert folders > 300 and not list(tmp_path.iterdir())
    assert run("command") == [folders, *expected]
    few, *found = run("command")
    assert few < 20 and found == expected
    for entry in (tmp_path / "transformers").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"LlamaConfig", b"LlamaConfug"))
    assert run("command") == [folders, *expected]
