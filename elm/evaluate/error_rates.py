"""The word and character error rates of transcripts."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from elm.evaluate import Metrics


def error_rates(pairs: Iterable[tuple[str, str]]) -> Metrics:
    """Of references and their transcripts: all edits over the references' whole length, without case or punctuation."""
    word_edits = character_edits = words = characters = 0
    for pair in pairs:
        reference, transcript = map(normalized, pair)
        word_edits += edit_distance(reference.split(), transcript.split())
        character_edits += edit_distance(reference, transcript)
        words += len(reference.split())
        characters += len(reference)
    return {"wer": word_edits / max(words, 1), "cer": character_edits / max(characters, 1), "words": words}


def normalized(text: str) -> str:
    kept = (character for character in text.lower() if not unicodedata.category(character).startswith("P"))
    return " ".join(unicodedata.normalize("NFC", "".join(kept)).split())


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Levenshtein's, a row of the table at a time."""
    others, steps = np.array(list(second), str), np.arange(len(second) + 1)
    row = steps
    for item in first:
        best = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != item))]
        row = np.minimum.accumulate(best - steps) + steps  # Insertions.
    return int(row[-1])
