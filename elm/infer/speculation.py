"""Guesses of the next tokens, which the model checks in the step that it takes anyway.

A guess is kept only if it is the token that the sampler draws there, so the output is the same as without guesses.
"""

import numpy as np

from elm.infer.runner import Runner
from elm.infer.scheduler import Scheduler
from elm.infer.sequence import Chunk

LONGEST_MATCH, SHORTEST_MATCH = 4, 2


def add_guesses(chunks: list[Chunk], scheduler: Scheduler, most: int, draft: Runner | None) -> None:
    """Guesses take only the room that the step has left, so they give way under load."""
    capacity = scheduler.capacity
    room = min(
        capacity.buckets[-1] - sum(len(chunk.tokens) for chunk in chunks),
        capacity.samples - sum(chunk.samples for chunk in chunks),
    )
    # Penalties and masks depend on each token before, which the sampler cannot know for a guess.
    open_ended = [c for c in chunks if c.samples and not c.sequence.adjusted and c.sequence.matcher is None]
    allowed = {}
    for chunk in open_ended:
        length = len(chunk.sequence.tokens)
        count = min(most, room // len(open_ended), chunk.sequence.max_length - length - 1)
        same_era = chunk.sequence.era_at(length + count) == chunk.sequence.era
        if count > 0 and same_era and scheduler.reserve(chunk.sequence, length + count):
            allowed[chunk.sequence] = count
    if draft is None:
        guesses = {sequence: look_up(sequence.tokens, count) for sequence, count in allowed.items()}
    else:
        guesses = {sequence: [] for sequence in allowed}
        # The draft sees every token, its last guess too, so that its pool is as complete as the model's.
        steps = [Chunk(c.sequence, c.start, c.tokens, int(c.sequence in allowed)) for c in chunks]
        while steps:
            drawn = zip(
                [step.sequence for step in steps if step.samples], draft.run(steps)[0][0, :, 0].tolist(), strict=True
            )
            steps = []
            for sequence, token in drawn:
                (own := guesses[sequence]).append(token)
                steps.append(
                    Chunk(sequence, len(sequence.tokens) + len(own) - 1, [token], int(len(own) < allowed[sequence]))
                )
    for chunk in open_ended:
        chunk.tokens += (own := guesses.get(chunk.sequence, []))
        chunk.samples += len(own)


def look_up(tokens: list[int], count: int) -> list[int]:
    """What followed the last time that the text ended as it does now."""
    history = np.array(tokens)
    ends, best = np.arange(len(tokens) - 1), None
    for back in range(min(LONGEST_MATCH, len(tokens))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if len(ends) and back + 1 >= SHORTEST_MATCH:
            best = ends[-1] + 1
    # A match close to the end is a loop, which is taken to go on.
    return [] if best is None else np.resize(history[best : best + count], count).tolist()
