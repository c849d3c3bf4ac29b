"""EasyDeL's spelling of a config, rewritten into elm's before anything else sees it."""

from elm.config.dialect.translation import translate

__all__ = ["translate"]
