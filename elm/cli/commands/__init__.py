"""One module for each command. Its docstring is its help; it has `add_arguments(parser)` and `run(arguments)`.

`run` may return an exit status. All of these modules are imported for `elm --help`, so each imports what is heavy
inside `run`.
"""

COMMANDS = (
    "init",
    "validate",
    "plan",
    "train",
    "generate",
    "chat",
    "serve",
    "eval",
    "compare",
    "export",
    "merge",
    "run",
    "schema",
)
