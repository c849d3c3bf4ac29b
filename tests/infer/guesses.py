"""Draft tokens that a test chooses, since a tiny random model seldom repeats itself."""

from elm.infer.lookup import Guess, Lookup


def script_guesses(monkeypatch, answers, wrong_every):
    """Make prompt lookup guess the answer that `answers` has for each prompt, with every so many tokens wrong."""

    def best(lookup, *_):
        prompt, answer = lookup._tokens[: lookup._prompt_length], lookup._tokens[lookup._prompt_length :]
        rest = answers[tuple(prompt)][len(answer) :]
        return Guess(rest[0] ^ (len(answer) % wrong_every == 0), 0.95) if rest else None

    monkeypatch.setattr(Lookup, "_best", best)
