"""Choose each prompt's best and worst answer, wherever in a file its answers are."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from elm.errors import DataError

_EXTREMES = """
SELECT best.answer, worst.answer FROM (SELECT prompt, min(rowid) AS first FROM answers GROUP BY prompt) AS prompts
JOIN answers AS best
  ON best.rowid = (SELECT rowid FROM answers WHERE prompt = prompts.prompt ORDER BY reward DESC, rowid LIMIT 1)
JOIN answers AS worst
  ON worst.rowid = (SELECT rowid FROM answers WHERE prompt = prompts.prompt ORDER BY reward, rowid LIMIT 1)
ORDER BY first
"""


def best_and_worst(answers: Iterable[tuple[str, float, Any]]) -> Iterator[tuple[Any, Any]]:
    """Take each answer's prompt key, reward and JSON value. Prompts keep their order, and the first of a tie wins."""
    try:
        # With no name, SQLite keeps the database in a temporary file, so memory does not grow with the answers.
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE answers (prompt TEXT, reward REAL, answer TEXT)")
            rows = ((prompt, reward, json.dumps(answer, default=str)) for prompt, reward, answer in answers)
            database.executemany("INSERT INTO answers VALUES (?, ?, ?)", rows)
            database.execute("CREATE INDEX by_prompt ON answers (prompt, reward)")
            for best, worst in database.execute(_EXTREMES):
                yield json.loads(best), json.loads(worst)
    except sqlite3.OperationalError as error:
        raise DataError(f"The answers could not be sorted: {error}. Set TMPDIR to a folder with room.") from error
