"""The scheduler and the state manager, on a device that keeps in each page only what decides its content."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from elm import SamplingParams
from elm.infer.capacity import Capacity
from elm.infer.requests.images import MediaSpan
from elm.infer.requests.sequence import Completion, Generation, Request, Sequence
from elm.infer.scheduler import Scheduler
from elm.infer.speculation import add_draft_tokens
from elm.layers.state import CROSS, PAGED, RECURRENT, StateKind

PAGE, LONGEST, SEQS = 4, 48, 4
WINDOWED = StateKind("windowed", 6)
MODELS = {
    "paged": {PAGED: 14},
    "windowed": {WINDOWED: 6},
    "two windows": {PAGED: 30, WINDOWED: 9, StateKind("windowed", 11): 8},
    "recurrent": {RECURRENT: 3},
    "hybrid": {PAGED: 13, WINDOWED: 12, RECURRENT: 8},
    "encoder-decoder": {PAGED: 4, CROSS: 15},
}


def scheduler_of(pages):
    sizes = {"page_size": PAGE, "max_length": LONGEST, "seqs": SEQS, "samples": 8, "buckets": (1, 4, 12), "steps": 3}
    return Scheduler(Capacity(pages=pages, page_bytes={}, tolerated_padding=2, draft_tokens=3, **sizes))


def sequence_of(prompt, max_tokens=1, **request):
    request = Request(SamplingParams(max_tokens=max_tokens), Generation(prompt, [Completion(0)]), set(), b"", **request)
    return Sequence(request, 0, 0, SimpleNamespace(add=lambda _: "", flush=lambda: "", stopped=False), None)


def content(sequence, tokens):
    """All that the state after these tokens depends on."""
    media = tuple(span for span in sequence.request.media if span.start < len(tokens))
    return sequence.request.adapter, media, tuple(sequence.source), tuple(tokens)


class Device:
    def __init__(self):
        self.memory = {}

    def encode(self, sequence):
        for at in range(len(sequence.source)):
            self.memory[CROSS, sequence.pages[CROSS][at // PAGE], at % PAGE] = content(sequence, []), at

    def run(self, chunks):
        """As in a layer: paged state is all written before any is read, and recurrent state is read first."""
        writes, checks, late_writes = {}, [], {}
        for chunk in chunks:
            sequence = chunk.sequence
            tokens = sequence.tokens[: chunk.start] + chunk.tokens
            for kind, row in sequence.pages.items():
                if kind == RECURRENT:
                    assert (row[0] < 0) == (chunk.start == 0)
                    checks += [((kind, row[0]), content(sequence, tokens[: chunk.start]))] if chunk.start else []
                    late_writes[kind, row[1]] = content(sequence, tokens[: len(sequence.tokens)])
                elif kind == CROSS:
                    source = range(len(sequence.source))
                    checks += [((kind, row[at // PAGE], at % PAGE), (content(sequence, []), at)) for at in source]
                else:
                    for at in range(max(chunk.start + 1 - (kind.window or LONGEST), 0), len(tokens)):
                        checks.append(((kind, row[at // PAGE], at % PAGE), content(sequence, tokens[: at + 1])))
                        writes |= [checks[-1]] if at >= chunk.start else []
        self.memory |= writes
        assert [place for place, expected in checks if self.memory.get(place) != expected] == []
        self.memory |= late_writes


def take_step(scheduler, device, random, drafts=False):
    chunks, admitted = scheduler.schedule()
    assert chunks, "no sequence can go on"
    for sequence in admitted:
        if sequence.needs_encoding:
            device.encode(sequence)
    if drafts:
        add_draft_tokens(chunks, scheduler, None)
    assert sum(len(chunk.tokens) for chunk in chunks) <= 12
    device.run(chunks)
    for chunk in chunks:
        sequence, sure = chunk.sequence, len(chunk.tokens) - max(chunk.samples - 1, 0)
        sequence.num_computed = chunk.start + sure
        for at in range(chunk.samples):
            sequence.accept(token := int(random.integers(2)), None)
            if sequence.output.finish_reason:
                scheduler.remove(sequence)
            if sequence.output.finish_reason or chunk.tokens[sure + at : sure + at + 1] != [token]:
                break
            sequence.num_computed += scheduler.state.rewindable


def assert_books_balance(scheduler):
    assert sorted(scheduler.free_slots + [sequence.slot for sequence in scheduler.running]) == list(range(SEQS))
    for table in scheduler.state.tables:
        assert table.holdings.keys() == set(scheduler.running)
        rows = (sequence.pages[table.kind][own.num_released :] for sequence, own in table.holdings.items())
        held = Counter(page for row in rows for page in set(row) - {-1})
        assert table.pool.ref_counts == [held[page] for page in range(table.pool.num_pages)]
        assert table.pool.num_free == table.pool.num_pages - len(held)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", MODELS)
def test_arrivals_hang_ups_and_preemptions_lose_no_page_and_share_no_wrong_one(model, seed):
    random, scheduler, device = np.random.default_rng(seed), scheduler_of(MODELS[model]), Device()
    stems, sequences = random.integers(2, size=(3, 30)).tolist(), []
    while len(sequences) < 60 or scheduler.running or scheduler.waiting:
        if len(sequences) < 60 and (random.random() < 0.2 or not (scheduler.running or scheduler.waiting)):
            prompt = stems[random.integers(3)][: random.choice([1, 8, 17, 30])] + [1] * random.integers(3)
            request = {"start_id": 0 if CROSS in MODELS[model] else None, "adapter": random.choice([None, None, "a"])}
            request["media"] = (MediaSpan(6, 9, random.choice([b"cat", b"dog"])),) if random.random() < 0.3 else ()
            request["group"] = len(sequences) if seed >= 3 else None
            for _ in range(random.choice([1, 1, 3])):
                sequences.append(sequence_of(prompt, int(random.integers(1, 16)), **request))
                scheduler.waiting.append(sequences[-1])
        take_step(scheduler, device, random, drafts=bool(seed % 2))
        if random.random() < 0.05 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(gone := live[random.integers(len(live))])
            gone.end("abort")
        assert_books_balance(scheduler)
    assert {sequence.output.finish_reason for sequence in sequences} == {"length", "abort"}
    assert any(sequence.request.result.cached_tokens for sequence in sequences)
    assert scheduler.preemptions or model == "recurrent"


def test_a_window_holds_a_few_pages_however_long_the_sequence():
    scheduler, device, held = scheduler_of({PAGED: 12, WINDOWED: 12}), Device(), []
    scheduler.waiting.append(sequence_of([1] * 5, 43))
    while scheduler.running or scheduler.waiting:
        take_step(scheduler, device, np.random.default_rng(0))
        held.append([table.pool.num_pages - table.pool.num_free for table in scheduler.state.tables])
    assert np.max(held, axis=0).tolist() == [12, 3]


def test_a_recurrent_state_is_cached_where_prompts_part_and_for_siblings():
    scheduler, device, random = scheduler_of({PAGED: 40, RECURRENT: 8}), Device(), np.random.default_rng(0)

    def cached(*prompts):
        scheduler.waiting.extend(sequences := list(map(sequence_of, prompts)))
        while scheduler.running or scheduler.waiting:
            take_step(scheduler, device, random)
        return [sequence.request.result.cached_tokens for sequence in sequences]

    system = [7] * 13
    assert [cached(system + [question] * 9) for question in (1, 2, 3)] == [[0], [0], [12]]
    assert cached([5] * 10, [5] * 10, [5] * 10) == [0, 8, 8]


def test_a_new_group_starts_at_once_beside_one_that_fills_every_slot():
    scheduler, device, random = scheduler_of({PAGED: 60}), Device(), np.random.default_rng(0)
    scheduler.waiting.extend(many := [sequence_of([1] * 2, 20, group="many") for _ in range(10)])
    for _ in range(3):
        take_step(scheduler, device, random)
    assert scheduler.running == many[:SEQS]

    scheduler.waiting.extend(short := [sequence_of([2] * 2, 2, group="short") for _ in range(2)])
    take_step(scheduler, device, random)
    assert scheduler.running == [*many[: SEQS - 1], short[0]]
    for _ in range(5):
        take_step(scheduler, device, random)
    assert [sequence.output.finish_reason for sequence in short] == ["length", "length"]
    assert scheduler.preemptions == 1
    assert not any(sequence.output.finish_reason for sequence in many)

    while scheduler.running or scheduler.waiting:
        take_step(scheduler, device, random)
    assert [len(sequence.output.token_ids) for sequence in many] == [20] * 10


@pytest.mark.parametrize("groups", [range(SEQS + 2), [None] * (SEQS + 2)])
def test_single_sequences_and_those_without_a_group_wait_their_turn(groups):
    scheduler, device = scheduler_of({PAGED: 60}), Device()
    scheduler.waiting.extend(sequences := [sequence_of([1], 5, group=group) for group in groups])
    for _ in range(4):
        take_step(scheduler, device, np.random.default_rng(0))
    assert (scheduler.running, scheduler.preemptions) == (sequences[:SEQS], 0)


def test_no_answer_begins_before_its_prompt_is_scored():
    scheduler, device, random = scheduler_of({PAGED: 40, RECURRENT: 8}), Device(), np.random.default_rng(0)
    scheduler.waiting.append(sequence_of([5] * 10))
    while scheduler.running or scheduler.waiting:
        take_step(scheduler, device, random)

    # The second could go on from the cached snapshot, while the first must compute the whole prompt.
    scheduler.waiting.extend([scoring := sequence_of([5] * 10), sibling := sequence_of([5] * 10)])
    scoring.request.result.prompt_logprobs = [None]
    while not sibling.output.finish_reason:
        take_step(scheduler, device, random)
    assert scoring.num_computed == 10
