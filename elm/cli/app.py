"""Parsing the command line, and turning outcomes into exit statuses."""

import errno
import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType

from elm.cli.commands import COMMANDS
from elm.config.validation import suggestion
from elm.console import console, notice
from elm.errors import ElmError, GateError
from elm.process import own_process

DONE, FAILED, USER_ERROR, GATE_FAILED = 0, 1, 2, 3
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO)


def main(argv: Sequence[str] | None = None) -> int:
    own_process()
    words = list(sys.argv[1:] if argv is None else argv)
    # Flags may stand before the command too.
    name = next((word for word in words if word in COMMANDS), None)
    if name is None or not (words[0] == name or words[0].startswith("-")):
        return _without_command(words)
    words.remove(name)
    command = _command(name)
    parser = ArgumentParser(
        f"elm {name}", description=command.__doc__, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
    )
    command.add_arguments(parser)
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        # Only the first is named, and without its value, which may be a secret.
        hint = " Settings take no dashes: write KEY=VALUE." if "overrides" in arguments else ""
        parser.error(f"{unknown[0].partition('=')[0]} is not an argument of this command.{hint}")
    return exit_status(lambda: command.run(arguments))


def exit_status(action: Callable[[], int | None]) -> int:
    try:
        status = action() or DONE
        sys.stdout.flush()
        return status
    except ElmError as error:
        console.quiet = False  # Only the first host prints, but the error may be on this host alone.
        notice(str(error))
        return GATE_FAILED if isinstance(error, GateError) else USER_ERROR
    except KeyboardInterrupt:
        notice("Interrupted.")
        return FAILED
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        console.quiet = False
        notice(f"{error.filename or 'A file'} cannot be read or written: {error.strerror}.")
        return USER_ERROR


def _command(name: str) -> ModuleType:
    return import_module(f"elm.cli.commands.{name}")


def _without_command(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"elm {version('elm-jax')}")
        return DONE
    if words[:1] in (["-h"], ["--help"], ["help"]):
        print(_overview())
        return DONE
    if words:
        notice(f"{words[0].partition('=')[0]} is not a command.{suggestion(words[0], COMMANDS)}\n")
    notice(_overview())
    return USER_ERROR


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{str(_command(name).__doc__).splitlines()[0]}" for name in COMMANDS)
    return f"""usage: elm COMMAND [CONFIG] [KEY=VALUE ...] [flags]

Train and run Hugging Face models in JAX from one YAML file.

commands:
{commands}

examples:
  elm init HuggingFaceTB/SmolLM2-135M-Instruct --out sft.yaml
  elm train sft.yaml data.train=chats.jsonl trainer=lora

`elm COMMAND --help` says more, and `elm --version` prints the version."""
