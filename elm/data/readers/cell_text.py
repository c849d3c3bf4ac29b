"""A workbook's cell as the text that a CSV file of the same table holds."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from elm.data.notes import note

_DIGITS = 15  # Excel keeps no more, and the stored float may have noise beyond them.
_PLAIN_FORMAT = re.compile(r"(0{1,30})(?:\.(0{1,30}))?(%?)")
_ANY_FLOAT = Context(prec=400, rounding=ROUND_HALF_UP)


def cell_text(value: Any, number_format: str | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return _unescaped(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format or "General")
    # Excel makes a date of what is typed as 1/2, so the user should hear of it.
    note("Some cells are dates or times, and are read in the form 2024-01-31 13:45:00.")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if is_day and "h" not in (number_format or "").lower() else value)


def _unescaped(text: str) -> str:
    """XML cannot hold control characters, so Excel writes a carriage return as _x000D_."""
    return re.sub(r"_x(00[01][0-9A-Fa-f])_", lambda code: chr(int(code[1], 16)), text)


def _number(value: float, number_format: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.{_DIGITS}g}")
    if not (plain := _PLAIN_FORMAT.fullmatch(number_format)):
        if number_format.lower() not in ("general", "@"):
            note(f"Numbers of the format {number_format!r:.40} are read as they are stored, without it.")
        return f"{number:f}"
    whole, decimals, percent = (part or "" for part in plain.groups())
    shown = _ANY_FLOAT.quantize(number.scaleb(2 * len(percent)), Decimal(1).scaleb(-len(decimals)))
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    return f"{'-' * (shown < 0)}{shown.copy_abs():0{width}f}{percent}"
