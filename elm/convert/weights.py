"""Which weights train and how they are held: LoRA, quantization, number types and templates."""

import json
import re

from elm.convert import reasons
from elm.convert.conversion import Conversion

TARGETS = "trainer.lora.target_modules"
_OWN_TEMPLATES = ("chatml", "llama3")


def translate_targets(run: Conversion, name: str, parameters: str | None = None) -> None:
    """As PEFT reads them: a list of endings, or one regular expression."""
    given = run.given(name)
    experts = run.words(parameters) if parameters else []
    keys = [name, *filter(None, [parameters])]
    if isinstance(given, str):
        endings = [rf"(?:.*\.)?{re.escape(ending)}" for ending in experts if given != "all-linear"]
        run.put(TARGETS, "|".join([str(given), *endings]), *keys)
    elif run.words(name) == ["all-linear"]:
        run.put(TARGETS, "all-linear", *keys)
    elif given or experts:
        run.put(TARGETS, [*run.words(name), *experts], *keys)
    else:
        run.put(TARGETS, ["q_proj", "v_proj"])
        run.differs("PEFT chooses LoRA's modules by the family. Those written here are its choice for most decoders.")


def translate_dropout(run: Conversion, name: str, *, is_disabled: bool) -> None:
    """TRL's trainers of preferences turn all dropout off, and that of the adapters too."""
    run.put("trainer.dropout", not is_disabled, "disable_dropout")
    if run.setting("trainer.lora.rank") is None:
        run.no_effect(reasons.NO_LORA, name)
    elif is_disabled:
        run.no_effect(f"{run.tool} turns all dropout off for this objective.", name)
    else:
        run.copy(name, "trainer.lora.dropout")


def quantize(run: Conversion, bits: int, *names: str) -> None:
    run.put("quantization.dtype", "nf4" if bits == 4 else "int8", *names)
    if bits == 8:
        run.differs("elm's int8 has a scale for each block of weights, and none of bitsandbytes' outlier columns.")


def translate_bitsandbytes(run: Conversion, kind: str) -> None:
    """`kind` is the key that names the 4-bit format."""
    for name, bits in (("load_in_8bit", 8), ("load_in_4bit", 4)):
        if run.is_on(name):
            quantize(run, bits, name)
    if run.is_on("load_in_4bit") and run.word(kind) not in ("", "nf4"):
        run.unsupported("Of bitsandbytes' 4-bit formats elm has nf4, which this run uses.", kind)
    run.translated("load_in_8bit", "load_in_4bit", kind)


def translate_template(run: Conversion, name: str) -> None:
    """The tools ship templates of their own under the families' names. elm takes the checkpoint's."""
    template = run.word(name)
    model = re.sub(r"[^a-z0-9]", "", str(run.setting("model.name_or_path")).lower())
    family = re.match("[a-z]*", template)
    if template in _OWN_TEMPLATES:
        if run.setting("model.chat_template") not in (None, template):
            run.unsupported("elm has one chat template for a whole run.", name)
        elif run.setting("model.chat_template") is None:
            run.within(target="model").put("chat_template", template, name)
        run.translated(name)
    elif family and family[0] and family[0] in model:
        run.translated(name)
        run.differs(
            f"Chats are written with the checkpoint's own template. {run.tool}'s copy may differ, as in its default "
            "system prompt. If the checkpoint has none, set model.chat_template."
        )
    else:
        advice = "elm uses the checkpoint's own template. For another, name a Jinja file as model.chat_template."
        run.unsupported(advice, name)


def translate_deepspeed(run: Conversion) -> None:
    """transformers makes DeepSpeed's numbers agree with its own, but not its kind of optimizer or schedule."""
    settings = run.value("deepspeed")
    if isinstance(settings, str) and (path := run.find(settings)):
        try:
            with path.open(encoding="utf-8-sig") as file:
                settings = json.loads(file.read(1 << 20))
        except (OSError, ValueError, RecursionError):
            run.refuse("deepspeed", f"names {path}, which cannot be read as JSON.")
    if isinstance(settings, str):
        run.differs("DeepSpeed's file was not found. If it names an optimizer or a scheduler, set those by hand.")
    elif isinstance(settings, dict):
        optimizer = settings.get("optimizer")
        is_adam = not isinstance(optimizer, dict) or str(optimizer.get("type")).lower() in ("adam", "adamw")
        if settings.get("scheduler") or not is_adam:
            run.unsupported("Its own optimizer or scheduler is not carried over.", "deepspeed")
    run.no_effect(reasons.DEVICES, "deepspeed")
