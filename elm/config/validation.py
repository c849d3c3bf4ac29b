"""A `Document` into an instance of any pydantic schema, or one error that lists all of its faults."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from elm.config.document import Document, Plain, walk
from elm.config.faults import explain
from elm.config.interpolation import interpolate
from elm.config.shapes import Shape
from elm.config.values import typed

Schema = TypeVar("Schema", bound=BaseModel)


def validate(document: Document, schema: type[Schema]) -> Schema:
    shape = Shape.of(schema)
    # Hydra's own node describes sweeps, and may refer to values that only a sweep has.
    hydra = document.tree.pop("hydra", None)
    if isinstance(hydra, dict) and "mode" in hydra:
        document.fault(("hydra", "mode"), "is not read. Remove it, and start a sweep with -m.")
    unset = {key for key, value in walk(document.tree) if isinstance(value, Plain) and value == "???"}
    for key in unset:
        document.fault(key, "is `???`. Give it a value, in the file or on the command line.")
    reported = unset | interpolate(document, shape)
    tree = typed(document.tree, shape, document.folder)
    try:
        config = schema.model_validate(tree)
    except ValidationError as error:
        for key, message in explain(error, tree, shape):
            if key not in reported:
                document.fault(key, message)
    # Outside the `except`, so that pydantic's error, which quotes values, is in no traceback.
    document.raise_faults()
    return config
