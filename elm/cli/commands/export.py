"""Write the model as configured: its dtype, merged adapter and quantization.

The path of the result is printed on stdout. Nothing is ever overwritten.

examples:
  elm export sft.yaml model.adapter=runs/sft/adapter --out merged
  elm export runs/sft/checkpoints/200 --out step-200
  elm export runs/sft/model quantization=nf4 --out small
  elm export runs/sft/model --format gguf --gguf-type q8_0 --out sft.gguf
  elm export sft.yaml model.adapter=runs/sft/adapter --format gguf-lora --out sft-lora.gguf
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from elm.cli.arguments import add_config, open_config, output_argument
from elm.errors import ConfigError

GGUF_TYPES = ("f16", "bf16", "q8_0", "q6_k", "q4_k_m", "q4_0")


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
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
    with open_config(arguments.config, arguments.overrides) as config:
        from elm.builders.export import export_gguf, export_gguf_lora, export_hf

        if arguments.format == "gguf-lora":
            print(export_gguf_lora(config, out))
        else:
            print(export_gguf(config, out, arguments.gguf_type or "f16") if is_gguf else export_hf(config, out))
