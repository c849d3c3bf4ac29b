"""Errors that the user can fix. The command line prints them without a traceback and exits with status 2."""


class ElmError(Exception):
    """The base class of errors in the user's config, data or checkpoint. The message gives the cause and a remedy.

    try:
        elm.build_trainer("sft.yaml").train()
    except elm.ElmError as error:
        print(error)
    """


class ConfigError(ElmError):
    """A setting is invalid, alone or for this model or machine.

    `key` is the dotted key to blame, if there is one, and begins the message:
    `ConfigError("must be even.", "trainer.max_length")` reads "trainer.max_length must be even."
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key} {message}" if key else message)
        self.key = key


class DataError(ElmError):
    """A data file or one of its rows cannot be used. If a `RowEncoder` raises it, elm adds the file and line."""


class CheckpointError(ElmError):
    """A model, adapter or saved run cannot be read or written, as when a tensor is missing or has the wrong shape."""


class TrainingError(ElmError):
    """A run cannot continue. Its last good checkpoint is kept."""


class NumericalError(ElmError):
    """A model's outputs are NaN or infinite, as when activations overflow with `loader.dtype=fp16`."""


class RequestError(ElmError):
    """The engine refuses a generation request. `param` names the invalid field, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GateError(ElmError):
    """A model does not meet a condition of `eval.require`. The command line exits with status 3.

    In a pipeline, `stages` is the content of its `pipeline.json`.
    """

    stages: list[dict[str, object]]
