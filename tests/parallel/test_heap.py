from unittest.mock import MagicMock

from elm.parallel import heap


def test_a_refused_reservation_does_not_stop_training(monkeypatch):
    libc = MagicMock()
    monkeypatch.setattr(heap, "_libc", libc)
    monkeypatch.setattr(heap, "_IS_GLIBC", True)
    monkeypatch.setattr(heap, "owns_process", lambda: True)
    with heap.keeping_freed_memory("cpu", 2**62):  # More than any address space.
        libc.mallopt.assert_called_with(heap._M_TRIM_THRESHOLD, -1)
    libc.malloc_trim.assert_called_once()
