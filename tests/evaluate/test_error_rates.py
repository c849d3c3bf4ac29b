from elm.evaluate.metrics import edit_distance, transcript_scores


def test_edits_are_summed_over_the_references_without_case_or_punctuation():
    pairs = [("The cat sat.", "the cat, sat"), ("a b c d", "a x c d e"), ("go on", "")]
    assert transcript_scores(pairs).metrics == {"wer": 4 / 9, "cer": 8 / 23, "words": 9}
    assert edit_distance("kitten", "sitting") == 3
