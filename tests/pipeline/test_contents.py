import json
import os

from elm.files import file_checksum
from elm.pipeline import contents
from elm.pipeline.contents import code_of, content_of


def test_a_file_is_read_once_but_again_after_an_edit_that_keeps_its_size_and_time(tmp_path, monkeypatch):
    def counted(path):
        read.append(path)
        return file_checksum(path)

    read, file = [], tmp_path / "weights.bin"
    monkeypatch.setattr(contents, "file_checksum", counted)
    file.write_text("one")
    first, times = content_of(str(file)), file.stat()
    assert content_of(str(file)) == first and read == [file]
    file.write_text("two")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert content_of(str(file)) != first


def test_the_images_that_rows_name_are_part_of_their_content(tmp_path):
    image = tmp_path / "café 1.PNG"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"images": [image.name], "text": "See other.png or not."}))
    (tmp_path / "rows.csv").write_text(f"text,image\nHi,{image.name}\r\n")
    seen = set()
    for pixels in (b"1", b"2"):
        image.write_bytes(pixels)
        seen |= {content_of(str(tmp_path / name)) for name in ("rows.jsonl", "rows.csv")}
    assert len(seen) == 4


def test_a_name_that_lies_across_two_blocks_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_BLOCK_BYTES", 37)
    images = [tmp_path / f"picture-{number:03}.png" for number in range(100)]
    for image in images:
        image.touch()
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"image": image.name}) + "\n" for image in images))
    assert contents.media_of(str(tmp_path / "rows.jsonl")) == images


def test_code_is_a_functions_file_and_what_it_imports_beside_it(tmp_path):
    (tmp_path / "tools").mkdir()
    texts = {"a.py": "import json, b", "b.py": "import a\nfrom tools.c import x", "tools/c.py": "x = 1", "other.py": ""}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    seen = [code_of(f"{tmp_path}/a.py:f")]
    for name, text in texts.items():
        (tmp_path / name).write_text(text + "\n")
        seen.append(code_of(f"{tmp_path}/a.py:f"))
    assert len(set(seen)) == 4 and seen[-1] == seen[-2]


def test_an_image_in_the_working_directory_counts_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (rows := tmp_path / "data/rows.jsonl").parent.mkdir()
    rows.write_text('{"image": "cat.png"}')
    (tmp_path / "cat.png").write_bytes(b"1")
    before = content_of(str(rows))
    (tmp_path / "cat.png").write_bytes(b"2")
    assert content_of(str(rows)) != before


def test_a_pipelines_results_are_no_part_of_a_folder_around_them(tmp_path):
    (tmp_path / "task.yaml").write_text("task: mine")
    before = content_of(str(tmp_path))
    (tmp_path / "runs/p/gate").mkdir(parents=True)
    for name in ("pipeline.json", "gate/eval.json"):
        (tmp_path / "runs/p" / name).write_text("[]")
    assert content_of(str(tmp_path)) == before
