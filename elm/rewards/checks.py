"""The checks of rewards that need no model and no rows."""

from collections.abc import Sequence

from elm.config.interpolation import reference_to
from elm.config.schema.rewards import RewardConfig
from elm.errors import ConfigError
from elm.rewards.functions import UserFunction, import_function


def check_rewards(configs: Sequence[RewardConfig], key: str) -> None:
    """Import the user's functions, and check their signatures and the judges' keys. `key` names the list."""
    for index, config in enumerate(configs):
        check_reward(config, f"{key}.{index}")


def check_reward(config: RewardConfig, key: str) -> UserFunction | None:
    """Check one reward, and return its function if it has one."""
    if config.judge is not None and (secret := config.judge.api_key) is not None:
        text = secret.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            cause = "has characters that a header cannot hold" if text else "is not set"
            raise ConfigError(f"is {reference_to(secret)}, but that variable {cause}.", f"{key}.judge.api_key")
    return None if config.function is None else import_function(config.function, f"{key}.function")
