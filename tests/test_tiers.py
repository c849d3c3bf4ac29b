import re
from collections import Counter
from pathlib import Path

from tests.tiers import EXHAUSTIVE, SLOW


def test_each_name_in_the_tables_is_that_of_one_test():
    sources = (path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    counts = Counter(name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    assert [name for name in SLOW | EXHAUSTIVE if counts[name] != 1] == []
