"""Choose the sequences that run in the next step, within a budget of tokens and the pools' pages.

The queue is first come, first served, except that an HTTP call with many sequences shares the slots with later calls.
"""

from collections import Counter, deque

from elm.infer.capacity import Capacity
from elm.infer.kv_cache import StateManager
from elm.infer.requests.images import PromptImages
from elm.infer.requests.sequence import PENDING, Chunk, Sequence


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.state = StateManager(capacity.pages, capacity.page_size)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.free_slots = list(range(capacity.seqs))

    def schedule(self) -> tuple[list[Chunk], list[Sequence]]:
        """Return the step's chunks, and the sequences that got a slot for it.

        Only the last running sequence can have more than a page of prefill left, so no decode waits for a prefill.
        """
        for sequence in self.running[::-1]:
            if sequence.update_rope_range():
                self.requeue(sequence)
            else:
                self.state.advance(sequence)
        self._free_slot_for_new_group()
        chunks: list[Chunk] = []
        admitted: list[Sequence] = []
        used, budget, admits, skipped = 0, self.capacity.buckets[-1], True, 0
        while used < budget:
            if len(chunks) + skipped == len(self.running):
                if not (admits and self._admit(budget - used)):
                    break
                admitted.append(self.running[-1])
            sequence = self.running[len(chunks) + skipped]
            start, stop, length = sequence.num_computed, self.state.next_stop(sequence), sequence.length
            if sequence.num_pending and length >= sequence.max_length:
                skipped += 1  # Its last token is on its way.
                continue
            end = min(stop, start + budget - used)
            if end - start > 1 and sequence is self.running[-1] and not self._can_start_another:
                end = start + self.capacity.without_waste(used + end - start, used) - used
            if (images := sequence.request.images) and sequence.request.whole_images:
                end = self._end_outside_image(images, start, end, start + budget - used)
                if end == start:
                    break
            if not self.state.reserve(sequence, end):
                # The newest sequence is preempted, and later recomputes those of its pages that were reused.
                self._preempt(self.running[-1])
                admits = False
                continue
            chunks.append(Chunk(sequence, start, sequence.tokens[start:end] or [PENDING], int(end == length)))
            self.state.publish(sequence, end)
            used += end - start
            if end < stop or length - end > self.capacity.page_size:
                break
            if end < length and sequence.scores_prompt:
                break  # The request's other answers echo these scores, so they must not begin sooner.
        return chunks, admitted

    def _end_outside_image(self, images: PromptImages, start: int, end: int, limit: int) -> int:
        """A step that would end inside an image takes the rest of it if that is within `limit`, and else none."""
        span = next((span for span in images.spans if span.start < end < span.stop), None)
        return end if span is None else span.stop if span.stop <= limit else max(span.start, start)

    def steps_ahead(self, chunks: list[Chunk]) -> int:
        """Return how many steps the device may take, from this one on, before the host reads their tokens."""
        if self.capacity.overlaps:
            sampled = (chunk.sequence for chunk in chunks if chunk.samples)
            return 1 if any(map(_needs_next_token, sampled)) else self.capacity.steps
        # The steps share one dispatch, so all sequences must decode.
        count = min(self.capacity.steps, self.capacity.ahead_tokens // max(len(chunks), 1))
        if count <= 1 or self._can_start_another:
            return 1
        for chunk in chunks:
            sequence, length = chunk.sequence, len(chunk.sequence.tokens)
            # A first token is not kept waiting, and the host makes each mask of a grammar.
            if (images := sequence.request.images) and images.lie_in(chunk.start, length):
                return 1
            if chunk.start + 1 != length or length == sequence.prompt_length or sequence.matcher is not None:
                return 1
            count = min(count, sequence.max_length - length)
            if sequence.rope_range_at(length + count - 1) != sequence.rope_range:
                return 1
        return count if all(self.state.reserve(chunk.sequence, chunk.start + count) for chunk in chunks) else 1

    def start(self, chunk: Chunk) -> None:
        """Count the chunk as computed, but for its draft tokens. Whatever reads its state runs after it."""
        chunk.sequence.num_computed = chunk.start + len(chunk.tokens) - max(chunk.samples - 1, 0)
        chunk.sequence.num_pending += chunk.samples > 0

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.state.free(sequence)
        self.free_slots.append(sequence.slot)
        sequence.slot, sequence.num_pending = -1, 0
        sequence.removals += 1

    @property
    def _can_start_another(self) -> bool:
        return bool(self.waiting and self.free_slots)

    def _admit(self, budget: int) -> bool:
        if not self._can_start_another:
            return False
        sequence = self._next_waiting(self._slots_by_group())
        is_new = not sequence.num_computed
        if not self.state.admit(sequence, budget):
            return False
        if is_new and sequence.output.index == 0:
            cached_source = 0 if sequence.needs_encoding else len(sequence.source)
            sequence.request.result.cached_tokens = sequence.num_computed + cached_source
        sequence.slot = self.free_slots.pop()
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _slots_by_group(self) -> Counter[object]:
        return Counter(sequence.request.group for sequence in self.running if sequence.request.group is not None)

    def _next_waiting(self, slots: Counter[object]) -> Sequence:
        """Return the first in the queue, among those whose group holds the fewest slots."""
        first = self.waiting[0]
        if not slots[first.request.group]:  # The usual case, which must not scan a long queue.
            return first
        return min(self.waiting, key=lambda sequence: slots[sequence.request.group])

    def _free_slot_for_new_group(self) -> None:
        """If a waiting group holds no slot, the largest group gives up its youngest sequence, but never its last.

        The new group's other sequences wait for slots that come free, since a preemption may cost a prefill.
        """
        if self.free_slots or not self.waiting:
            return
        slots = self._slots_by_group()
        if max(slots.values(), default=0) < 2 or slots[self._next_waiting(slots).request.group]:
            return
        self._preempt(max(reversed(self.running), key=lambda sequence: slots[sequence.request.group]))

    def _preempt(self, sequence: Sequence) -> None:
        self.requeue(sequence)
        self.preemptions += 1

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)


def _needs_next_token(sequence: Sequence) -> bool:
    """Whether the host must read the next token before another step: to make a mask, or to start over for RoPE."""
    return sequence.matcher is not None or sequence.rope_range_at(sequence.length + 1) != sequence.rope_range
