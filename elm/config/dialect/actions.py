"""EasyDeL's `actions` in elm's spelling."""

from typing import Any

from elm.config.dialect import keys
from elm.config.dialect.editing import word
from elm.config.document import Document


def translate_actions(document: Document) -> list[str]:
    """Return the keys that were dropped, since they have no effect."""
    actions, idle = document.tree.get("actions"), []
    for at, action in enumerate(actions if isinstance(actions, list) else ()):
        assert isinstance(actions, list)
        if isinstance(action, str):
            action = {action: None}
        if not isinstance(action, dict) or len(action) != 1:
            continue
        ((given, settings),) = action.items()
        name = keys.ACTIONS.get(given, given)
        if isinstance(settings, dict):
            settings = dict(settings)
            inert = keys.INERT_IN_ACTIONS.get(str(name), ())
            idle += [f"actions.{at}.{given}.{key}" for key in inert if settings.pop(key, None) is not None]
            if name == "serve":
                _check_server(document, ("actions", str(at), given), settings)
            elif name in ("to_json", "to_yaml") and settings.keys() == {"path"}:
                settings = settings["path"]
        actions[at] = {name: settings or {}} if settings or name in ("eval", "serve") else name
    return idle


def _check_server(document: Document, key: tuple[str, ...], settings: dict[str, Any]) -> None:
    if word(settings.pop("require_api_key", None)) not in ("none", "false"):
        document.fault((*key, "require_api_key"), "needs the key itself. Set inference.api_key in its place.")
