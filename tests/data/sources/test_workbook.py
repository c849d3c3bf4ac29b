import csv
import datetime
import zipfile

import openpyxl
import pytest

from elm.config import SourceConfig
from elm.data.sources.files import read_file
from elm.errors import DataError

TABLE = [["prompt", "completion"], ["a", "b"], ["c", "d"]]
ROWS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]


@pytest.fixture
def write(tmp_path):
    def write(rows, change=lambda sheet: None, **replaced):
        """`replaced` holds pairs of bytes, for what only other writers put in a file."""
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(tmp_path / "draft.zip")
        with zipfile.ZipFile(tmp_path / "draft.zip") as draft:
            parts = {name: draft.read(name) for name in draft.namelist()}
        for old, new in replaced.values():
            assert any(old in part for part in parts.values())
            parts = {name: part.replace(old, new) for name, part in parts.items()}
        with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as file:
            for name, part in parts.items():
                file.writestr(name, part)
        return tmp_path / "a.xlsx"

    return write


def read(path):
    return [row for _, row in read_file(path)]


def test_a_sheet_gives_the_rows_of_the_same_csv(write, tmp_path):
    header = ["", " prompt", "completion"]
    table = [["My data", "", ""], [""] * 3, header, ["", '雪, "x"\ny', "007"], [""] * 3, header, ["", "NA", ""]]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)
    path = write([[cell or None for cell in row] for row in table], lambda sheet: sheet.merge_cells("A1:C1"))
    assert read(path) == read(tmp_path / "a.csv")
    assert [place for place, _ in read_file(path)] == [f"{path}, row 4", f"{path}, row 7"]


def test_typed_cells_become_text(write):
    cells = [
        (3.0, "General", "3"),
        (1.1 * 3, "General", "3.3"),
        (0.00001, "General", "0.00001"),
        (123456789012345, "General", "123456789012345"),
        (7, "000", "007"),
        (-2.345, "0.00", "-2.35"),
        (0.125, "0.0%", "12.5%"),
        (1200.5, '"$"#,##0.00', "1200.5"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 13, 45), "yyyy-mm-dd h:mm", "2024-02-01 13:45:00"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
        ("a_x000D_\nb", "@", "a\nb"),
    ]

    def with_formats(sheet):
        for row, (_, number_format, _) in enumerate(cells, 2):
            sheet.cell(row, 1).number_format = number_format

    path = write([["text"], *([value] for value, _, _ in cells)], with_formats)
    assert [row["text"] for row in read(path)] == [text for _, _, text in cells]


def test_a_wrong_declared_size_and_far_formatting_change_nothing(write):
    assert read(write(TABLE, size=(b'ref="A1:B3"', b'ref="A1"'))) == ROWS
    assert read(write(TABLE, lambda sheet: setattr(sheet["XFD1048576"], "number_format", "0.0"))) == ROWS


def test_a_formula_gives_its_stored_value_and_is_refused_without(write):
    table = [["text"], ["=1+1"]]
    with pytest.raises(DataError, match="formula in A2 has no stored value"):
        read(write(table))
    assert read(write(table, value=(b"<f>1+1</f>", b"<f>1+1</f><v>2</v>"))) == [{"text": "2"}]
    zero = (b"<f>1+1</f>", b"<f>1+1</f><v>0</v>")
    with pytest.raises(DataError, match="no stored value"):
        read(write(table, value=zero))
    assert read(write(table, value=zero, calculated=(b' fullCalcOnLoad="1"', b""))) == [{"text": "0"}]


def test_a_sheet_of_notes_is_passed_over_and_named(write, load):
    path = write(TABLE, lambda sheet: sheet.parent.create_sheet("Read me", 0).append(["Collected in May"]))
    assert read(path) == ROWS
    assert list(load(str(path)).train.source_stats[0].notes) == ["Only the sheet 'Sheet' is used, and not 'Read me'."]


def test_one_of_several_sheets_is_named(write, load, texts, tmp_path):
    def add(sheet, state="visible"):
        sheet.parent.create_sheet("Empty")
        other = sheet.parent.create_sheet("More")
        other.append(["text"])
        other.append(["more"])
        other.sheet_state = state

    assert read(write(TABLE, lambda sheet: add(sheet, "hidden"))) == ROWS
    path = str(write(TABLE, add))
    (tmp_path / "~$a.xlsx").touch()
    with pytest.raises(DataError, match="has the sheets 'Sheet', 'More'"):
        load(path)
    assert texts(load((SourceConfig(path=path.replace("a.xlsx", "*.xlsx"), name="more"),)).train) == ["more<|im_end|>"]
    assert len(texts(load((SourceConfig(path=path, name="Sheet"),)).train)) == 2
    with pytest.raises(DataError, match="no sheet 'Less'"):
        load((SourceConfig(path=path, name="Less"),))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sheet: sheet.merge_cells("A2:A3"), "row 2: The cells A2:A3 are merged"),
        (lambda sheet: sheet.cell(3, 2, "#N/A"), "row 3: The cell B3 holds the error #N/A"),
        (lambda sheet: sheet.cell(3, 3, "stray"), "row 3: This row has cells to the right"),
        (lambda sheet: sheet.cell(1, 2, "prompt"), "Two columns are named 'prompt'"),
        (lambda sheet: sheet.cell(1_000_000, 16_000, "far"), "more than 50,000,000 cells"),
    ],
)
def test_an_ambiguous_sheet_is_refused(write, change, cause):
    with pytest.raises(DataError, match=cause):
        read(write(TABLE, change))


def test_bombs_damage_and_other_formats_are_refused(write, tmp_path):
    with pytest.raises(DataError, match="unpacks to 20 MiB"):
        read(write(TABLE, bomb=(b"<sheetData>", b"<sheetData>" + b" " * (20 << 20))))
    for replacement in (b"<row", b'<row r="99999999999"/>', b"<a>" * 99):
        with pytest.raises(DataError, match="is damaged"):
            read(write(TABLE, broken=(b"</sheetData>", replacement + b"</sheetData>")))
    for name, content, cause in [
        ("b.xlsx", write(TABLE).read_bytes()[:900], "is damaged"),
        ("b.xlsx", b"prompt,completion\n", "is not an .xlsx workbook"),
        ("b.xlsx", b"\xd0\xcf\x11\xe0", "has a password, or is an .xls file"),
        ("b.xls", b"", "Save it as .xlsx or CSV"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=cause):
            read(tmp_path / name)
