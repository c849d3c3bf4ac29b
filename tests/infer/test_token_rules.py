from types import SimpleNamespace

import numpy as np
import pytest

import elm
from elm.errors import CheckpointError
from elm.infer.sampling.constraints import RuleMatcher, TokenRules, name_unapplied
from elm.infer.sampling.params import Defaults
from elm.infer.transcriber import split_window
from tests.speech import write_bart


def allowed(answer, first_timestamp=0, **rules):
    """Of ten tokens, of which 3 ends an answer of six at most."""
    matcher = RuleMatcher(TokenRules.read(rules), 10, [4], 6, {3}, (), first_timestamp, tuple(answer))
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    ("answer", "rules", "banned"),
    [
        ([], {"forced_bos_token_id": 0}, range(1, 10)),
        ([0] * 5, {"forced_eos_token_id": 9}, range(9)),
        ([], {"suppress_tokens": [1], "begin_suppress_tokens": [2, 99]}, [1, 2]),
        ([0], {"suppress_tokens": [1], "begin_suppress_tokens": [2]}, [1]),
        ([0], {"min_length": 3}, [3]),
        ([0, 0], {"min_length": 3}, []),
        ([1, 2, 5, 1, 2], {"no_repeat_ngram_size": 3}, [5]),
    ],
)
def test_a_rule_bans_its_tokens(answer, rules, banned):
    assert allowed(answer, **rules) == [token for token in range(10) if token not in banned]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [([], [6, 7]), ([7], [0, 1, 2, 3, 4]), ([7, 0], [0, 1, 2, 3, 4, 8, 9]), ([7, 0, 8], [3, 4, 8, 9])],
)
def test_timestamps_come_in_rising_pairs(answer, expected):
    assert allowed(answer, 6, max_initial_timestamp_index=1) == expected


@pytest.mark.parametrize(
    ("tokens", "times", "resume"),
    [
        ([1, 2], [(0, 50)], None),
        ([100, 1, 120], [(0, 20)], None),
        ([100, 1, 120, 125, 2, 140], [(0, 20), (25, 40)], None),
        ([100, 1, 120, 125, 2], [(0, 20)], 20),
    ],
)
def test_a_window_is_heard_again_from_its_last_whole_segment(tokens, times, resume):
    spans, found = split_window(tokens, 100, 50)
    assert ([span[:2] for span in spans], found) == (times, resume)


def test_other_settings_are_named_and_bad_ones_refused(capsys):
    name_unapplied({"num_beams": 4, "length_penalty": 1.0, "bad_words_ids": [[1]], "max_length": 9}, {"max_length"})
    assert "have num_beams, bad_words_ids, which" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="min_length"):
        TokenRules.read({"min_length": "long"})


def test_a_decoders_settings_that_are_not_applied_are_named(capsys):
    settings = {"suppress_tokens": [5], "no_repeat_ngram_size": 3, "num_beams": 2, "max_length": 4096, "top_k": 7}
    assert Defaults.read(settings, {}, SimpleNamespace(encoder=None)).params.top_k == 7
    told = " ".join(capsys.readouterr().err.split())
    assert "have num_beams, suppress_tokens, no_repeat_ngram_size, which" in told
    assert "greedily" not in told


def test_an_encoder_decoder_answers_by_its_checkpoints_rules(tmp_path, one_device):
    rules = {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "no_repeat_ngram_size": 1}
    write_bart(tmp_path, **rules, max_length=9, min_length=9, num_beams=4)
    sizes = "inference.max_num_seqs=1", "inference.max_num_batched_tokens=1"
    first, again = elm.build_engine(elm.load_config(str(tmp_path), "loader.dtype=fp32", *sizes)).generate(["Hi", "Hi"])
    ids = first.outputs[0].token_ids
    assert (ids[0], ids[-1], len(ids), len(set(ids))) == (1, 2, 8, 8)
    assert again.outputs[0].token_ids == ids
