"""Axolotl's `datasets`. An entry's `type` says which columns it has, and how they become a prompt."""

from elm.convert.conversion import Conversion, Reason
from elm.convert.sources import (
    CONTENT_FIELDS,
    OTHER_TURNS,
    ROLE_FIELDS,
    ROLE_NAMES,
    check_word,
    name_columns,
    new_source,
    open_sources,
)
from elm.convert.trainer import BUILT_IN_TEMPLATES, translate_held_out, translate_template

# Stanford Alpaca's prompts, which a model must see verbatim.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_ALPACA_SYSTEM = (f"{_TASK}, paired with an input that provides further context. {_REQUEST}", f"{_TASK}. {_REQUEST}")
_ALPACA_STYLES = {
    "alpaca": "{system}\n\n### Instruction:\n{instruction}\n\n|### Input:\n{input}\n\n|### Response:\n",
    "alpaca:chat": "SYSTEM: {system}\nUSER: {instruction}\n|{input}\n|ASSISTANT:",
}
"""The part between the bars is left out for a row with no input."""
_PREFERENCE_LAYOUTS = {
    "default": {},
    "argilla_chat": {},
    "prompt_pairs": {},
    "ultra": {},
    "intel": {"prompt": "question"},
    "icr": {"prompt": "input"},
}
_CHAT_COLUMNS = {"messages": "field_messages", "tools": "field_tools"}
_PAIR_COLUMNS = {"chosen": "field_chosen", "rejected": "field_rejected"}
_OTHER_TYPE = "elm lacks this way to make prompts. It reads the rows by their fields, with the chat template."


def translate_data(run: Conversion, objective: str) -> None:
    _translate_template(run)
    if isinstance(run.given("pretraining_dataset"), str):
        new_source(run, "train").copy("pretraining_dataset", "path")
    else:
        for entry in run.items("pretraining_dataset"):
            for source in open_sources(entry, "train"):
                name_columns(source, {"text": "text_column"})
                check_word(source, "type", ("pretrain",))
    if run.given("pretraining_dataset") or run.is_on("streaming"):
        run.differs("elm reads all of the data before it trains. For a large dataset, give the source num_rows.")
    for name, purpose in (("datasets", "train"), ("test_datasets", "eval")):
        for entry in run.items(name):
            for source in open_sources(entry, purpose):
                _translate_type(source, objective)
                _translate_template(source)
    if run.given("test_datasets"):
        run.no_effect(Reason.OVERRULED, "val_set_size")
    else:
        translate_held_out(run, "val_set_size")
    truncates = run.word("excess_length_strategy") == "truncate"
    run.check(truncates, "elm cuts long rows, and says how many.", "excess_length_strategy")
    if not truncates:
        run.differs("elm cuts a row that is longer than max_length, and says how many. Axolotl drops it.")


def _translate_template(entry: Conversion) -> None:
    name, jinja = entry.word("chat_template"), entry.text("chat_template_jinja")
    if jinja and "{" not in jinja:
        entry.within(target="model").put("chat_template", jinja, "chat_template_jinja", "chat_template")
    elif jinja:
        advice = "Save the template in a file, and name that as model.chat_template."
        entry.unsupported(advice, "chat_template_jinja", "chat_template")
    elif name.startswith("tokenizer_default_fallback_"):
        entry.translated("chat_template")
        entry.differs("If the checkpoint has no chat template, elm stops and asks for model.chat_template.")
    elif name in ("", "tokenizer_default"):
        entry.translated("chat_template")
    else:
        translate_template(entry, "chat_template")


def _translate_type(source: Conversion, objective: str) -> None:
    if isinstance(source.given("type"), dict):
        if objective == "sft":
            _translate_custom_format(source)
        else:
            fields = ("prompt", "chosen", "rejected", "completion")
            name_columns(source, {name: f"type.field_{name}" for name in fields})
            source.put("use_chat_template", False)
        return
    kind = source.word("type").removesuffix(":instruct")
    if objective != "sft":
        _translate_preferences(source, kind, objective)
    elif kind == "chat_template":
        _translate_turns(source)
    elif kind in _ALPACA_STYLES:
        head, with_input, tail = _ALPACA_STYLES[kind].split("|")
        source.put("prompt_format", head.replace("{system}", _ALPACA_SYSTEM[0]) + with_input + tail, "type")
        source.put("no_input_format", head.replace("{system}", _ALPACA_SYSTEM[1]) + tail, "type")
        source.put("use_chat_template", False, "type")
    elif kind == "completion":
        source.put("columns.text", source.text("field") or "text", "type", "field")
    elif kind:
        source.unsupported(_OTHER_TYPE, "type")
    source.translated("type")


def _translate_custom_format(source: Conversion) -> None:
    name_columns(source, {name: f"type.field_{name}" for name in ("instruction", "input", "output")})
    system = source.text("type.system_prompt")
    opening = (source.text("type.system_format") or "{system}").replace("{system}", system) if system else ""
    formats = {
        "prompt_format": ("format", "{instruction} {input} "),
        "no_input_format": ("no_input_format", "{instruction} "),
    }
    for target, (name, default) in formats.items():
        # Axolotl fills them with str.format, which halves doubled braces.
        form = (source.text(f"type.{name}") or default).replace("{{", "{").replace("}}", "}")
        source.put(target, opening + form, f"type.{name}", "type.system_prompt", "type.system_format")
    source.put("use_chat_template", False)
    source.unsupported("A prompt_format has no place for a row's own system prompt.", "type.field_system")


def _translate_turns(source: Conversion) -> None:
    name_columns(source, _CHAT_COLUMNS)
    for name in ("message_field_role", "message_property_mappings.role"):
        check_word(source, name, ROLE_FIELDS)
    for name in ("message_field_content", "message_property_mappings.content"):
        check_word(source, name, CONTENT_FIELDS)
    for role, names in ROLE_NAMES.items():
        check_word(source, f"roles.{role}", names)
    reason = "elm trains the replies, or with data.train_on_inputs all turns."
    check_word(source, "roles_to_train", ROLE_NAMES["assistant"], reason)
    source.check(source.text("message_field_training") in ("train", "training"), OTHER_TURNS, "message_field_training")


def _translate_preferences(source: Conversion, kind: str, objective: str) -> None:
    """The type is a template and a layout of columns, such as `chatml.intel`."""
    template, _, layout = kind.partition(".")
    is_known_layout = layout in _PREFERENCE_LAYOUTS and (objective, layout) != ("kto", "argilla_chat")
    if kind == "bradley_terry.chat_template":
        source.put("columns.prompt", "input", "type")
    elif template == "chat_template":
        _translate_turns(source)
        name_columns(source, _PAIR_COLUMNS)
    elif template in BUILT_IN_TEMPLATES and is_known_layout:
        for field, column in _PREFERENCE_LAYOUTS[layout].items():
            source.put(f"columns.{field}", column, "type")
        if source.setting("model.chat_template") in (None, template):
            source.within(target="model").put("chat_template", template, "type")
        else:
            source.unsupported("elm has one chat template for a whole run.", "type")
    elif kind:
        source.unsupported(_OTHER_TYPE, "type")
