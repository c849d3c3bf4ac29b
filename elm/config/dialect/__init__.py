"""EasyDeL's spelling of a config, rewritten into elm's before anything else sees it."""

from elm.config.dialect.translation import is_nested_dialect, translate, unwrap

__all__ = ["is_nested_dialect", "translate", "unwrap"]
