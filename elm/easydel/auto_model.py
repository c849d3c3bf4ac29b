"""The call that EasyDeL's model cards begin with."""

import os
from typing import Any

from elm.builders import build_model
from elm.config import QuantizationConfig
from elm.config.faults import suggestion
from elm.easydel.names import as_settings
from elm.errors import ConfigError
from elm.models.base import Model

_KEYS = {
    "revision": "model.revision",
    **{name: f"loader.{name}" for name in ("dtype", "param_dtype", "precision", "from_torch", "verbose", "device")},
    "trust_remote_code": "loader.trust_remote_code",
    **{f"sharding_{name}": f"sharding.{name}" for name in ("axis_names", "axis_dims", "dcn_axis_dims")},
    **{name: f"sharding.{name}" for name in ("auto_shard_model", "partition_axis", "partition_rules", "shard_fns")},
    **{name: f"platform.{name}" for name in ("backend", "platform")},
    "config_kwargs": "base_config.values",
    "quantization_config": "quantization.model",
    "apply_quantization": "quantization.apply_quantization",
}


class AutoEasyDeLModelForCausalLM:
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: Any) -> Model:
        """As in EasyDeL, both dtypes are fp32 unless given."""
        config: dict[str, Any] = {
            "model": {"name_or_path": pretrained_model_name_or_path, "task": "causal-lm"},
            "loader": {"dtype": "fp32", "param_dtype": "fp32"},
        }
        for name, value in options.items():
            if name not in _KEYS:
                raise ConfigError(f"from_pretrained has no argument {name}.{suggestion(name, _KEYS)}")
            if value is not None:
                section, key = _KEYS[name].split(".")
                config.setdefault(section, {})[key] = dict(value) if isinstance(value, QuantizationConfig) else value
        return build_model(as_settings(config))
