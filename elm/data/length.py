"""`max_length: auto`: the shortest length at which no row is cut or dropped."""

from collections.abc import Iterable

from elm.data.chat import Chat
from elm.data.encoders import RowEncoder
from elm.data.sources import Source
from elm.data.store import whole_rows
from elm.errors import DataError

# The attention kernels work in blocks of this many tokens.
_MULTIPLE = 128


def fitted_length(sources: Iterable[Source], chat: Chat, encoder: RowEncoder, least: int, key: str) -> int:
    """Plain text loses nothing in windows, so it takes `least` whatever its size. `key` is the setting to name."""
    limit = chat.max_positions
    if encoder.truncates and least == limit:
        return least
    ledgers = (whole_rows(source, chat, encoder, least) for source in sources)
    longest, place = max((ledger.longest, ledger.longest_place) for ledger in ledgers)
    if limit is not None and longest > limit and not encoder.truncates:
        answer = f", {encoder.reserved:,} of them for its answer" if encoder.reserved else ""
        raise DataError(
            f"{place}: This row needs {longest:,} tokens{answer}, and the model has {limit:,} positions. "
            f"Shorten such rows, or set {key}={limit} to have them cut or dropped."
        )
    length = least if longest <= least else longest + -longest % _MULTIPLE
    return min(length, limit or length)
