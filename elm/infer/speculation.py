"""Speculative decoding: propose draft tokens, which the model verifies in the step that it takes anyway.

A draft token is accepted only if the sampler draws it there, so the output is the same as without speculation.
"""

import numpy as np

from elm.infer.requests.sequence import Chunk, Sequence
from elm.infer.runner import Runner
from elm.infer.scheduler import Scheduler

LONGEST_MATCH, SHORTEST_MATCH = 4, 2


def add_draft_tokens(chunks: list[Chunk], scheduler: Scheduler, most: int, draft: Runner | None) -> None:
    """Add draft tokens to the chunks. They take only the step's spare room, so they give way under load."""
    capacity = scheduler.capacity
    room = min(
        capacity.buckets[-1] - sum(len(chunk.tokens) for chunk in chunks),
        capacity.samples - sum(chunk.samples for chunk in chunks),
    )
    # Penalties and masks depend on each token before, which the sampler cannot know for a draft.
    eligible = [c for c in chunks if c.samples and not c.sequence.adjusted and c.sequence.matcher is None]
    allowed = {}
    for sequence in (chunk.sequence for chunk in eligible):
        length = len(sequence.tokens)
        count = min(most, room // len(eligible), sequence.max_length - length - 1)
        same_rope = sequence.rope_range_at(length + count) == sequence.rope_range
        if count > 0 and same_rope and scheduler.state.reserve(sequence, length + count):
            allowed[sequence] = count
    if draft is None:
        proposed = {sequence: ngram_draft(sequence.tokens, count) for sequence, count in allowed.items()}
    else:
        proposed = _run_draft_model(draft, chunks, allowed)
    for chunk in eligible:
        draft_tokens = proposed.get(chunk.sequence, [])
        chunk.tokens += draft_tokens
        chunk.samples += len(draft_tokens)


def _run_draft_model(draft: Runner, chunks: list[Chunk], allowed: dict[Sequence, int]) -> dict[Sequence, list[int]]:
    """The draft model also reads its own last draft token, so that its cache is as complete as the target's."""
    proposed: dict[Sequence, list[int]] = {sequence: [] for sequence in allowed}
    steps = [Chunk(chunk.sequence, chunk.start, chunk.tokens, int(chunk.sequence in allowed)) for chunk in chunks]
    while steps:
        drawn = draft.run(steps)[0][0, :, 0].tolist()
        sampled, steps = [step.sequence for step in steps if step.samples], []
        for sequence, token in zip(sampled, drawn, strict=True):
            drafted = proposed[sequence]
            position = len(sequence.tokens) + len(drafted)
            drafted.append(token)
            steps.append(Chunk(sequence, position, [token], int(len(drafted) < allowed[sequence])))
    return proposed


def ngram_draft(tokens: list[int], count: int) -> list[int]:
    """Prompt lookup: the tokens that followed the longest, latest earlier match of the last n-gram."""
    history = np.array(tokens)
    ends, best = np.arange(len(tokens) - 1), None
    for back in range(min(LONGEST_MATCH, len(tokens))):
        ends = ends[(ends >= back) & (history[ends - back] == history[-1 - back])]
        if len(ends) and back + 1 >= SHORTEST_MATCH:
            best = ends[-1] + 1
    # A match close to the end is a loop, which is taken to go on.
    return [] if best is None else np.resize(history[best : best + count], count).tolist()
