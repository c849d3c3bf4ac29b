import io

from rich.console import Console

from elm import console


def test_progress_is_live_on_a_terminal_and_rare_in_a_log(monkeypatch):
    def shown(seconds, **settings):
        monkeypatch.setattr(console, "LOG_SECONDS", seconds)
        monkeypatch.setattr(console, "console", Console(file=(file := io.StringIO()), highlight=False, **settings))
        with console.showing_progress(lambda: "[3] rows") as advance:
            advance()
        return file.getvalue()

    assert "[3] rows" in shown(10, force_terminal=True, force_interactive=True)
    assert shown(10, force_terminal=True, force_interactive=True, quiet=True) == ""
    assert shown(10, force_terminal=False) == ""
    assert shown(0, force_terminal=False) == "[3] rows\n"
