"""Who runs in the next step: first come, first served, within a budget of tokens and the pool's pages."""

from collections import deque

from elm.infer.capacity import Capacity
from elm.infer.pages import Pages
from elm.infer.sequence import Chunk, Sequence


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pages = Pages(capacity.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._slots = list(range(capacity.seqs))

    def schedule(self) -> tuple[list[Chunk], list[Sequence]]:
        """The step's chunks, and the sequences that got a slot for it.

        At most one running sequence is still in its prompt, and it is the last, so no answer waits for a prompt.
        """
        for sequence in [sequence for sequence in reversed(self.running) if sequence.enter_era()]:
            self.remove(sequence)
            self.waiting.appendleft(sequence)
        admits = len(self._slots) >= self.capacity.least_free_slots
        chunks: list[Chunk] = []
        admitted: list[Sequence] = []
        used, budget = 0, self.capacity.buckets[-1]
        while used < budget:
            if len(chunks) == len(self.running):
                if not (admits and self._admit()):
                    break
                admitted.append(self.running[-1])
            sequence = self.running[len(chunks)]
            start, length = sequence.computed, len(sequence.tokens)
            if not self.reserve(sequence, length):
                self._preempt()
                continue
            count = min(length - start, budget - used)
            if count > 1 and not (self.waiting and self._slots):
                count = self.capacity.without_waste(used + count, used) - used
            chunks.append(Chunk(sequence, start, sequence.tokens[start : start + count], int(start + count == length)))
            self._name_pages(sequence, start + count)
            used += count
            if start + count < length:
                break
        return chunks, admitted

    def steps_ahead(self, chunks: list[Chunk]) -> int:
        """How many steps the device may take without the host: more than one only while all merely decode."""
        count = min(self.capacity.steps, self.capacity.ahead_tokens // max(len(chunks), 1))
        if count <= 1 or (self.waiting and self._slots):
            return 1
        for chunk in chunks:
            sequence, length = chunk.sequence, len(chunk.sequence.tokens)
            # A first token is not kept waiting, and the host makes each mask of a grammar.
            if chunk.start + 1 != length or length == sequence.prompt_length or sequence.matcher is not None:
                return 1
            count = min(count, sequence.max_length - length)
            if sequence.era_at(length + count - 1) != sequence.era:
                return 1
        return count if all(self.reserve(chunk.sequence, chunk.start + count) for chunk in chunks) else 1

    def reserve(self, sequence: Sequence, length: int) -> bool:
        if (missing := -(-length // self.capacity.page_size) - len(sequence.pages)) <= 0:
            return True
        pages = self.pages.take(missing)
        sequence.pages += pages or ()
        return pages is not None

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.pages.release(sequence.pages)
        self._slots.append(sequence.slot)
        sequence.pages, sequence.slot = [], -1

    def _admit(self) -> bool:
        if not (self.waiting and self._slots):
            return False
        sequence, size = self.waiting[0], self.capacity.page_size
        # Logits come only from tokens that are computed: the last one always, and all of a prompt that is scored.
        reusable = 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // size
        shared = self.pages.find(sequence.page_name(page, size) for page in range(reusable))
        if (pages := self.pages.take(-(-len(sequence.tokens) // size) - len(shared), shared)) is None:
            return False
        if sequence.output.index == 0 and not sequence.computed:
            sequence.request.result.cached_tokens = len(shared) * size
        sequence.pages, sequence.named_pages, sequence.computed = pages, len(shared), len(shared) * size
        sequence.slot = self._slots.pop()
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self) -> None:
        """The youngest gives up its pages, and later computes again whichever of them have been reused."""
        self.remove(sequence := self.running[-1])
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _name_pages(self, sequence: Sequence, length: int) -> None:
        """Each layer writes before it reads, so a page can be shared in the very step that fills it."""
        size = self.capacity.page_size
        while (page := sequence.named_pages) < length // size:
            self.pages.name(sequence.pages[page], sequence.page_name(page, size))
            sequence.named_pages += 1
