"""The `inference` section."""

from pydantic import PositiveInt, SecretStr

from elm.config.schema.base import Section


class InferenceConfig(Section):
    max_model_len: PositiveInt | None = None
    """Prompt and output tokens of one request. By default the model's, capped by memory."""
    max_num_seqs: PositiveInt = 32
    """Sequences that run at once."""
    enable_prefix_caching: bool = True
    """Reuse the keys and values of prompts that begin alike."""
    served_model_name: str | None = None
    """The name that clients ask for. By default `model.name_or_path`."""
    api_key: SecretStr | None = None
    """The bearer token that the server demands. It is never saved or logged."""
