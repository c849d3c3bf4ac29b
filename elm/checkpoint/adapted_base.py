"""What an adapter changes in the base itself: the weights that it holds whole."""

from elm.checkpoint.adapter_tensors import ADDED, PREFIX, name_in_base, table_rows_in
from elm.checkpoint.names import renamed_for
from elm.checkpoint.source import Combined, Places, TensorSource
from elm.errors import CheckpointError
from elm.models.base import Model
from elm.models.description import Description
from elm.models.detection import HEAD_MODULES
from elm.models.lora import untied


def changes_to_base(adapter: TensorSource, description: Description) -> list[str]:
    """The adapter's tensors that replace the base's, apart from a classifier's head."""
    heads = [name for name in HEAD_MODULES.get(description.task, ()) if name in description.family.names]
    in_head = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in heads)
    return sorted(name for name in adapter.tensors if not (ADDED.fullmatch(name) or name.startswith(in_head)))


def untied_for(adapter: TensorSource, description: Description) -> Description:
    """An adapter that changes the table or the head unties them, unless it only trains single rows."""
    if not description.generates or not description.spec.head.tied:
        return description
    paths = tuple(f"{PREFIX}{description.hugging_face_path(name)}." for name in ("head", "embedding"))
    is_changed = any(name.startswith(paths) and ".token_adapter." not in name for name in adapter.tensors)
    return untied(description) if is_changed else description


class AdaptedBase(Combined):
    """The base's tensors with those changes, by the model's names, and with a copy of the table for an untied head."""

    def __init__(self, model: Model, base: TensorSource, adapter: TensorSource) -> None:
        description, base = model.description, renamed_for(model, base)
        places: Places = {name: (base, name) for name in base.tensors}
        changes = changes_to_base(adapter, description)
        # Beside its factors PEFT may save a layer's own weight, which a tied head then shares.
        places |= {name_in_base(name): (adapter, name) for name in changes if ".base_layer." in name}
        if description.head_copies_table:
            head, table = (f"{description.hugging_face_path(name)}.weight" for name in ("head", "embedding"))
            if table in places:
                places.setdefault(head, places[table])
        places |= {name_in_base(name): (adapter, name) for name in changes if ".base_layer." not in name}
        super().__init__(base.name, places)


def check_changes(model: Model, adapter: TensorSource) -> None:
    description = model.description
    places = {name for parameter in model.parameters() for name in parameter.tensors}
    if model.tied_table is not None:
        places.add(f"{description.hugging_face_path('head')}.weight")
    for stored in changes_to_base(adapter, description):
        if name_in_base(stored) not in places:
            raise CheckpointError(
                f"{adapter.name} holds {stored}, which has no place in {description.repository.name}."
            )
    rows = table_rows_in(adapter, description) if model.vocabulary_parts() else 0
    if rows not in (0, description.spec.vocab_size):
        raise CheckpointError(
            f"{adapter.name} has a token table of {rows:,} rows, and the model has "
            f"{description.spec.vocab_size:,}. Set model.config_overrides.vocab_size={rows}, "
            "and model.tokenizer to the tokenizer that it was trained with."
        )
