"""Errors that the user can fix. The command line prints them without a traceback and exits with status 2."""


class ElmError(Exception):
    """The user's config, data or checkpoint is at fault."""


class ConfigError(ElmError):
    """Settings that are wrong, alone or for this model or machine. `key` is the dotted key at fault, if one is."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key} {message}" if key else message)
        self.key = key


class DataError(ElmError):
    """A data file or one of its rows cannot be used."""


class CheckpointError(ElmError):
    """A model, adapter or saved run cannot be read or written."""


class TrainingError(ElmError):
    """A run cannot go on. Its last good checkpoint stays."""


class NumericalError(ElmError):
    """A model's outputs are NaN or infinite."""


class RequestError(ElmError):
    """A generation request that the engine refuses. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
