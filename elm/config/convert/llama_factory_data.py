"""LLaMA-Factory's data sets, which a config names and `dataset_info.json` describes."""

from pathlib import Path

from elm.config.convert.conversion import Conversion
from elm.config.convert.monitoring import translate_held_out
from elm.config.convert.sources import CONTENT_FIELDS, ROLE_FIELDS, ROLE_NAMES, check_word, name_columns, new_source
from elm.config.document import Document
from elm.config.faults import suggestion
from elm.config.reading import read_document

_INFO = "dataset_info.json"
_ALPACA = {"instruction": "prompt", "input": "query", "output": "response", "history": "history"}
_SHARED = {"system": "system", "tools": "tools", "images": "images"}
_JUDGED = {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"label": "kto_tag"}}
_TAGS = {
    "role_tag": ROLE_FIELDS,
    "content_tag": CONTENT_FIELDS,
    "user_tag": ROLE_NAMES["user"],
    "assistant_tag": ROLE_NAMES["assistant"],
    "system_tag": ROLE_NAMES["system"],
    "observation_tag": ROLE_NAMES["tool"],
    "function_tag": ("function_call",),
}


def translate_data(run: Conversion, stage: str) -> None:
    info, folder = _read_info(run)
    for key, purpose in (("dataset", "train"), ("eval_dataset", "eval")):
        for name in run.words(key):
            if info is None:
                source = new_source(run.within("dataset_info", name), purpose)
                source.put("path", name)
            elif isinstance(info.tree.get(name), dict):
                source = new_source(run.attach(("dataset_info", name), info, name), purpose)
                _translate_place(source, folder)
            else:
                run.refuse(key, f"names {name!r}, which {folder / _INFO} lacks.{suggestion(name, info.tree)}")
            _translate_columns(source, stage)
            source.root.within(target=source.target).copy("max_samples", "num_rows")
        run.translated(key, "dataset_dir")
    _translate_mixture(run)
    if not run.words("eval_dataset"):
        translate_held_out(run, "val_size")
    if run.is_on("streaming"):
        run.differs("elm reads all of the data before it trains. For a large data set, give the source num_rows.")
    run.translated("streaming")


def _read_info(run: Conversion) -> tuple[Document | None, Path]:
    if (name := run.text("dataset_dir")) == "ONLINE":
        return None, Path()
    if name.startswith("REMOTE:"):
        run.refuse("dataset_dir", "is on the hub. Download it with `hf download`, and name that folder.")
    if (path := run.find(str(Path(name, _INFO)))) is None:
        run.refuse("dataset_dir", f"is {name!r}, and no {_INFO} is there. Run this from LLaMA-Factory's own folder.")
    info = read_document(path)
    info.raise_faults()
    return info, path.parent


def _translate_place(source: Conversion, folder: Path) -> None:
    if source.text("hf_hub_url"):
        source.copy("hf_hub_url", "path")
        source.copy("subset", "name")
        source.copy("split", "split")
    elif source.text("file_name"):
        path = folder / source.text("file_name")
        source.put("path", str(path / "*" if source.find(str(path)) and path.is_dir() else path), "file_name", "split")
    else:
        source.refuse("", "has neither file_name nor hf_hub_url. Download it, and give it a file_name.")
    source.unsupported("elm takes all rows, or the first num_rows, and no random sample.", "num_samples")


def _translate_columns(source: Conversion, stage: str) -> None:
    if (formatting := source.word("formatting") or "alpaca") not in ("alpaca", "sharegpt", "openai"):
        source.unsupported("elm reads the rows by their fields.", "formatting")
    source.translated("formatting", "ranking")
    if stage == "pt":
        source.put("columns.text", source.text("columns.prompt") or "instruction", "columns.prompt")
        return
    columns = dict(_ALPACA) if formatting == "alpaca" else {"messages": "messages"}
    columns |= _SHARED | _JUDGED.get("dpo" if stage == "rm" else stage, {})
    name_columns(source, {field: f"columns.{name}" for field, name in columns.items()})
    source.unsupported("elm refuses rows with video or audio in a chat.", "columns.videos", "columns.audios")
    for tag, known in _TAGS.items():
        check_word(source, f"tags.{tag}", known)
    if formatting == "alpaca":
        # An entry that lists its columns has an input only if it lists that too.
        has_input = source.given("columns") is None or source.text("columns.query")
        source.put("prompt_format", "{instruction}\n{input}" if has_input else "{instruction}")
        if has_input:
            source.put("no_input_format", "{instruction}")


def _translate_mixture(run: Conversion) -> None:
    strategy, count = run.word("mix_strategy") or "concat", len(run.words("dataset"))
    if strategy != "concat" and count > 1:
        shares = [float(share) for share in run.words("interleave_probs") if share.replace(".", "", 1).isdecimal()]
        if run.words("interleave_probs") and len(shares) != count:
            run.refuse("interleave_probs", "needs one number for each data set.")
        for at, share in enumerate(shares or [1.0] * count):
            run.put(f"data.train.{at}.weight", share, "mix_strategy", "interleave_probs")
        if strategy != "interleave_over":
            run.unsupported("elm repeats the scarcer sources, as interleave_over does.", "mix_strategy")
    run.translated("mix_strategy", "interleave_probs")
