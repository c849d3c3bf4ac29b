"""A table's header, in CSV and in workbooks alike: where it stands, and how it names the cells below."""

from collections.abc import Iterable, Sequence

from elm.data.notes import note
from elm.data.rows import PROMPT_FIELDS
from elm.errors import DataError

MAX_TITLE_LINES = 20
_FIELDS = {*PROMPT_FIELDS, "completion", "output", "text", "text_pair", "label", "chosen", "rejected", "input_ids"}


def expected_names(columns: Iterable[str]) -> set[str]:
    return _FIELDS | {column.strip().lower() for column in columns}


def count_title_lines(lines: Sequence[Sequence[str]], columns: Iterable[str]) -> int:
    """The header is the first line, unless a later one has more of the expected names and looks no less like one."""
    names = expected_names(columns)
    cells = [[cell for part in line if (cell := part.strip('" \n').lower())] for line in lines]
    known = [sum(cell in names for cell in row) for row in cells]
    if known[0] and (len(cells[0]) > 1 or max(known) < 2):
        return 0
    for number in range(1, len(lines)):
        is_widest = all(len(above) < len(cells[number]) for above in cells[:number])
        if known[number] > known[0] and (known[number] >= min(2, len(cells[number])) or is_widest):
            return number
    return 0


class Header:
    def __init__(self, cells: Sequence[str], place: str) -> None:
        self.names = names = [name.strip() for name in cells]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise DataError(f"{place}: Two columns are named {twice[0]!r:.60}. Rename one.")
        self.width = max((number for number, name in enumerate(names, 1) if name), default=0)

    def is_row(self, cells: Sequence[str]) -> bool:
        """Joined files repeat their header. In a single column, the same word may be a row."""
        is_header = self.width > 1 and [cell.strip("\ufeff ") for cell in cells] == self.names
        return bool("".join(cells).strip()) and not is_header

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()

    def named(self, cells: Sequence[str]) -> dict[str, str]:
        if any(cell.strip() and not name for name, cell in zip(self.names, cells, strict=False)):
            note("A column that has no name in the header is not used.")
        return {name: cell for name, cell in zip(self.names, cells, strict=False) if name}
