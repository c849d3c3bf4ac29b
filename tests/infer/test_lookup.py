import numpy as np

from elm.infer.lookup import Lookup


def guessed(prompt, answer, most=3):
    lookup = Lookup(prompt)
    lookup.update(answer)
    return [guess.token for guess in lookup.guess(most)]


def test_it_guesses_what_followed_the_longest_match():
    assert guessed([1, 2, 3, 4, 5, 9, 2, 3, 7], [1, 2, 3], 2) == [4, 5]
    assert guessed([9], [1, 2, 1, 2, 1, 2]) == [1, 2, 1]
    assert guessed([1, 2, 3], [4]) == []


def test_it_follows_a_copy_through_an_edit():
    # Token 18 comes twice more, later and with another successor.
    prompt = [*range(10, 30), 18, 50, 51, 18, 50, 52]
    assert guessed(prompt, [*range(10, 17), 99, 18]) == [19, 20, 21]
    assert guessed(prompt, [99, 18], 1) == [50]


def test_a_long_copy_is_followed_however_common_its_tokens_are():
    prompt = np.random.default_rng(0).integers(4, size=2000).tolist()
    assert guessed([9, *prompt], [9, *prompt[:30]], 15) == prompt[30:45]


def test_its_estimates_follow_how_often_it_is_right():
    def chance_after(successor):
        """Each round has a match of two tokens, which `successor` then continues or breaks."""
        lookup, answer = Lookup([token for start in range(0, 400, 10) for token in range(start, start + 3)]), []
        for start in range(0, 400, 10):
            lookup.update(answer := [*answer, 1000 + start, start, start + 1])
            (guess,) = lookup.guess(1)
            assert guess.token == start + 2
            answer.append(start + successor)
        return guess.chance

    assert chance_after(2) > 0.85
    assert chance_after(5) < 0.15
