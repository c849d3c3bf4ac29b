"""Write a model as configured, with its dtype and quantization. A training config means its run's result.

The path of the result is printed on stdout. Nothing is ever overwritten.

examples:
  elm export sft.yaml --out merged
  elm export sft.yaml quantization=nf4 --out small
  elm export runs/sft/checkpoints/200 --out step-200
  elm export runs/sft --format gguf --gguf-type q8_0 --out sft.gguf
  elm export sft.yaml --format gguf-lora --out sft-lora.gguf
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from elm.cli.arguments import add_model, is_on_command_line, meant_model, output_argument
from elm.config.schema.stages import GGUF_TYPES
from elm.errors import ConfigError
from elm.load import compose_run, validate_run
from elm.outputs import require_new_file, require_vacant


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--out",
        type=output_argument,
        required=True,
        metavar="DIR",
        help="a new or empty folder; for GGUF, also NAME.gguf",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("hf", "gguf", "gguf-lora"),
        help="hf, unless --out ends in .gguf or --gguf-type is set; gguf-lora is the adapter alone",
    )
    parser.add_argument("--gguf-type", type=str.lower, choices=GGUF_TYPES, help="default: f16")


def run(arguments: Namespace) -> None:
    out: Path = arguments.out
    implies_gguf = arguments.gguf_type is not None or out.suffix.lower() == ".gguf"
    if implies_gguf and arguments.format == "hf":
        raise ConfigError("--format hf takes neither --gguf-type nor an --out that ends in .gguf.")
    if arguments.format == "gguf-lora" and (arguments.gguf_type or out.suffix.lower() != ".gguf"):
        raise ConfigError("--format gguf-lora takes an --out that ends in .gguf, and no --gguf-type: it writes f32.")
    is_gguf = implies_gguf or arguments.format == "gguf"
    (require_new_file if out.suffix.lower() == ".gguf" else require_vacant)(out)
    document = compose_run(arguments.config, arguments.overrides)
    with document.locating_errors():
        written = validate_run(document)
        config = meant_model(document, written, base=arguments.base, as_adapter=arguments.format == "gguf-lora")
        from elm.builders.export import export_gguf, export_gguf_lora, export_hf, keeps_packing

        if arguments.format == "gguf-lora":
            print(export_gguf_lora(config, out))
        elif is_gguf:
            print(export_gguf(config, out, arguments.gguf_type or "f16"))
        elif not keeps_packing(written, config):
            print(export_hf(config, out, packed=False))
        else:
            print(export_hf(config, out, packed=is_on_command_line(document, "quantization", "dtype") or None))
