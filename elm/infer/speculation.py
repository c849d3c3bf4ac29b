"""Speculative decoding: propose draft tokens, which the model verifies in the step that it takes anyway.

A draft token is accepted only if the sampler draws it there, so the output is the same as without speculation.
"""

from itertools import accumulate
from operator import mul

from elm.infer.capacity import Capacity
from elm.infer.lookup import Lookup
from elm.infer.requests.sequence import Chunk, Sequence
from elm.infer.runner import Runner
from elm.infer.sampling.constraints import MaskWalk
from elm.infer.scheduler import Scheduler

# With more sequences a CPU is bound by arithmetic, and an accelerator would wait for the host's lookups.
MOST_SEQUENCES = 8
# The time to sample a draft token and attend to it, in steps of one token.
_TOKEN_COST = 0.02


def add_draft_tokens(chunks: list[Chunk], scheduler: Scheduler, draft: Runner | None) -> int:
    """Add draft tokens to the chunks, in the step's spare room. Return `steps_ahead` for the result."""
    capacity, steps = scheduler.capacity, scheduler.steps_ahead(chunks)
    # Beside a prompt, draft tokens would delay its first token.
    is_decoding = all(chunk.samples and chunk.start >= chunk.sequence.prompt_length for chunk in chunks)
    if not capacity.draft_tokens or (draft is None and not (is_decoding and 0 < len(chunks) <= MOST_SEQUENCES)):
        return steps
    room = min(
        capacity.buckets[-1] - sum(len(chunk.tokens) for chunk in chunks),
        capacity.samples - sum(chunk.samples for chunk in chunks),
    )
    sequences = [chunk.sequence for chunk in chunks if chunk.samples]
    walks = {sequence: MaskWalk(sequence.matcher) for sequence in sequences if sequence.matcher is not None}
    if draft is None:
        proposed = _look_up(chunks, walks, scheduler, room, steps)
        if any(proposed.values()) and any(sequence.num_pending for sequence in sequences):
            return 1  # These guesses are a token behind. The host catches up, and drafts in the next step.
    else:
        counts = {sequence: _room_for(sequence, room // len(sequences), scheduler) for sequence in sequences}
        proposed = _run_draft_model(draft, chunks, walks, counts)
    for chunk in chunks:
        tokens = proposed.get(chunk.sequence, [])
        chunk.tokens += tokens
        chunk.samples += len(tokens)
        if walk := walks.get(chunk.sequence):
            chunk.masks = walk.masks[: chunk.samples]
    if draft is not None or any(proposed.values()):
        return 1
    # A copy that an edit has broken soon goes on, which a long dispatch would miss.
    return min(steps, *(1 + _lookup_of(sequence).since_copy // 6 for sequence in sequences))


def _room_for(sequence: Sequence, wanted: int, scheduler: Scheduler) -> int:
    """Return how many draft tokens the sequence can take, and reserve their pages."""
    length = len(sequence.tokens)
    count = min(wanted, scheduler.capacity.draft_tokens, sequence.max_length - length - 1)
    same_rope = sequence.rope_range_at(length + count) == sequence.rope_range
    return count if count > 0 and same_rope and scheduler.state.reserve(sequence, length + count) else 0


def _look_up(
    chunks: list[Chunk], walks: dict[Sequence, MaskWalk], scheduler: Scheduler, room: int, steps: int
) -> dict[Sequence, list[int]]:
    guesses = {}
    for sequence in (chunk.sequence for chunk in chunks):
        lookup, most = _lookup_of(sequence), min(room, scheduler.capacity.draft_tokens)
        lookup.update(sequence.output.token_ids)
        guesses[sequence] = lookup.guess(min(most, sequence.max_length - len(sequence.tokens) - 1), walks.get(sequence))
    chances = [[guess.chance for guess in guessed] for guessed in guesses.values()]
    fixed = sum(len(chunk.tokens) for chunk in chunks)
    counts = draft_lengths(chances, fixed, room, steps, scheduler.capacity, scheduler.state.rewindable)
    return {
        sequence: [guess.token for guess in guessed[: _room_for(sequence, count, scheduler)]]
        for (sequence, guessed), count in zip(guesses.items(), counts, strict=True)
    }


def draft_lengths(
    chances: list[list[float]], fixed: int, room: int, steps: int, capacity: Capacity, rewindable: bool = True
) -> list[int]:
    """Choose how many of each sequence's guesses to verify, for the most expected tokens in a unit of time.

    The step has `fixed` tokens and `room` for more. Without draft tokens, the host would be `steps` steps behind.
    """
    cost, plain = capacity.step_cost, capacity.step_cost(capacity.bucket(fixed))
    ranked = [(chance, index) for index, guessed in enumerate(chances) for chance in accumulate(guessed, mul)]
    ranked.sort(key=lambda entry: -entry[0])
    expected = float(len(chances))
    best, best_rate = 0, expected / (plain + (0 if capacity.overlaps and steps > 1 else cost.dispatch / steps))
    for count, (chance, _) in enumerate(ranked[:room], 1):
        expected += chance
        extra = cost(capacity.bucket(fixed + count)) - plain + count * _TOKEN_COST
        # A state that cannot be rewound takes the accepted tokens again in the next step.
        rate = expected / (plain + extra * (1 if rewindable else 2) + cost.dispatch)
        if rate > best_rate:
            best, best_rate = count, rate
    chosen = [index for _, index in ranked[:best]]
    return [chosen.count(index) for index in range(len(chances))]


def _lookup_of(sequence: Sequence) -> Lookup:
    if sequence.lookup is None:
        prompt = list(sequence.request.result.prompt_token_ids)
        # An image's token may lie outside the vocabulary, so it must never be drafted.
        for span in reversed(sequence.request.media):
            del prompt[span.start : span.stop]
        sequence.lookup = Lookup(prompt)
    return sequence.lookup


def _run_draft_model(
    draft: Runner, chunks: list[Chunk], walks: dict[Sequence, MaskWalk], counts: dict[Sequence, int]
) -> dict[Sequence, list[int]]:
    """The draft model also reads its own last draft token, so that its cache is as complete as the target's."""
    proposed: dict[Sequence, list[int]] = {sequence: [] for sequence, count in counts.items() if count}
    steps = [Chunk(chunk.sequence, chunk.start, chunk.tokens, int(chunk.sequence in proposed)) for chunk in chunks]
    while steps:
        draft.run(steps)
        sampled, steps = [step.sequence for step in steps if step.samples], []
        for sequence, token in zip(sampled, draft.read()[0][0, :, 0].tolist(), strict=False):
            drafted, walk = proposed[sequence], walks.get(sequence)
            if walk is None or walk.take(token):
                position = len(sequence.tokens) + len(drafted)
                drafted.append(token)
                samples = int(len(drafted) < counts[sequence])
                steps.append(Chunk(sequence, position, [token], samples, walk.masks[-1:] if walk else None))
    return proposed
