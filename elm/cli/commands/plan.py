"""Say what a config would do, and whether it fits, without reading any weights.

A config with training data or trainer settings is planned for training, and any other for inference. For a pipeline, it
checks every stage, and says which would run and why.

examples:
  elm plan sft.yaml
  elm plan sft.yaml --devices 8xH100 sharding=auto
  elm plan HuggingFaceTB/SmolLM2-360M-Instruct quantization=int8 --json
"""

import json
import re
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from typing import Any

from elm.cli.arguments import add_config
from elm.config.document import Document
from elm.config.pipeline import has_stages, read_pipeline
from elm.console import columns
from elm.load import compose_run, validate_run

_SAMPLE_CHARACTERS = 2000


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    kinds = "H100, H200, B200, A100, A100-40GB, 24GB, T4, v5e, v5p, v6e or cpu"
    parser.add_argument("--devices", metavar="NxKIND", help=f"plan for other hardware, such as 8xH100: {kinds}")
    parser.add_argument("--estimate", action="store_true", help="count from the shapes, and compile nothing")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    document = compose_run(arguments.config, arguments.overrides)
    if has_stages(document):
        return print_stages(document, arguments.devices, as_json=arguments.json)
    with document.locating_errors():
        config = validate_run(document)
        from elm.builders.mesh import start_backend
        from elm.plan.devices import simulating
        from elm.plan.preflight import preflight

        # One process plans for all of them.
        config = config.replace_in("sharding", distributed=None)
        with simulating(arguments.devices, compiled=not arguments.estimate):
            start_backend(config.sharding)
            facts = preflight(config, compiled=not arguments.estimate)
    print(json.dumps(facts, indent=2) if arguments.json else _text(facts))


def print_stages(document: Document, devices: str | None = None, *, as_json: bool = False) -> None:
    from elm.pipeline.runner import Runner

    with document.locating_errors(), ExitStack() as stack:
        runner = Runner(read_pipeline(document))
        if devices:
            from elm.plan.devices import simulating

            stack.enter_context(simulating(devices, compiled=False))
        stages = runner.plan()
    rows = [["stage", "run", "would run", "memory", "since"]]
    for stage in stages:
        sizes = [stage[key] / 1e9 for key in ("bytes_per_device", "device_bytes") if key in stage]
        memory = "{:,.2f} of {:,.1f} GB".format(*sizes) if sizes else ""
        rows.append([stage["name"], stage["run"], "yes" if stage["runs"] else "no", memory, stage["reason"]])
    print(json.dumps(stages, indent=2) if as_json else columns(rows))


def _text(facts: dict[str, Any]) -> str:
    def size(count: int) -> str:
        return f"{count / 1e9:8,.2f} GB"

    lines = [
        f"task          {facts['task']}, for {facts['purpose']}",
        f"parameters    {facts['parameters']:,}",
        "mesh          " + " ".join(f"{name}={ways}" for name, ways in facts["mesh"].items()),
        f"memory        for each device, {facts['method']}",
        *(f"  {part.replace('_', ' '):12}{size(count)}" for part, count in facts["memory"].items() if count),
        f"  total       {size(facts['bytes_per_device'])} of {size(facts['device_bytes']).strip()}",
        *([f"  on the host {size(facts['offloaded_bytes'])}"] if "offloaded_bytes" in facts else []),
        *map(_state_line, facts["state"]),
        f"fits          {'yes' if facts['fits'] else 'no'}",
        *(f"  {step}" for step in facts["advice"]),
    ]
    if flops := facts.get("flops_per_token"):
        lines.append(f"arithmetic    {flops / 1e9:,.2f} GFLOP for each token of a forward pass")
    if "flops" in facts:
        lines += _step_lines(facts)
    if data := facts.get("data"):
        sample = "".join(f"«{run['text']}»" if run["trained"] else run["text"] for run in facts["sample"])
        # The terminal would interpret a row's control characters.
        sample = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", sample[:_SAMPLE_CHARACTERS])
        lines += [
            f"steps         {facts['steps']:,}",
            f"rows          {data['rows']:,} read, {data['dropped']:,} dropped, {data['cut']:,} cut",
            *(f"{'' if index else 'left out':14}{note}" for index, note in enumerate(facts["left_out"])),
            f"sample        with trained tokens in «»\n{sample}",
        ]
    return "\n".join(lines)


def _step_lines(facts: dict[str, Any]) -> list[str]:
    executed, repeated, needed = (facts[name] / 1e12 for name in ("flops", "recomputed_flops", "model_flops"))
    exchanged = ", ".join(f"{kind} {size / 1e9:,.2f} GB" for kind, size in sorted(facts["collectives"].items()))
    return [
        f"each step     {executed:,.2f} TFLOP on a device ({repeated:,.2f} recomputed); the model needs {needed:,.2f}",
        f"sends         {exchanged or 'nothing'}",
        f"kernels       {', '.join(facts['kernels']) or 'none'}",
        *(f"  {name} needs the driver, so a call with its buffers and FLOPs stood in" for name in facts["stand_ins"]),
    ]


def _state_line(state: dict[str, Any]) -> str:
    if "slots" in state:
        return f"state         recurrent: {state['bytes_per_sequence']:,} bytes a sequence, in {state['slots']:,} slots"
    kept = f"each of the last {state['window']:,} tokens" if "window" in state else "a token"
    return f"state         {state['kind']}: {state['bytes_per_token']:,} bytes for {kept}, room for {state['tokens']:,}"
