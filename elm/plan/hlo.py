"""Count what a compiled program does on one device, from its optimized HLO. XLA's own analysis omits GPU products."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from elm.ops.attention.spec import BACKWARD_FLOPS_RATIO

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%([^\s,]+)")
# In a ring of n devices, each sends this many times (n - 1) / n of the whole array.
_RING_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "ragged-all-to-all": 1}
_WITHOUT_KERNEL = "parameter", "constant", "bitcast", "tuple", "get-tuple-element", "while", "conditional", "call"
_READS_PART = "slice", "dynamic-slice", "gather"
_UPDATES = "dynamic-update-slice", "scatter"
_KEEPS_SIZE = "bitcast", "reshape", "convert", "bitcast-convert", "transpose"


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) / 8 if bits else 1)


class Collective(NamedTuple):
    kind: str
    arrays: list[Array]
    """The whole arrays, as an all-gather returns them and a reduce-scatter takes them."""
    devices: int
    times: float
    scope: str

    @property
    def sent_bytes(self) -> float:
        share = _RING_PASSES[self.kind] * (1 - 1 / self.devices) if self.kind in _RING_PASSES else 1
        return self.times * share * sum(array.nbytes for array in self.arrays)


@dataclass
class Work:
    flops: float = 0
    """The FLOPs of matrix products only."""
    recomputed_flops: float = 0
    """Those of `flops` that the backward pass repeats from the forward pass."""
    collectives: list[Collective] = field(default_factory=list)
    kernels: set[str] = field(default_factory=set)
    stand_ins: set[str] = field(default_factory=set)
    host_waits: Counter[str] = field(default_factory=Counter)
    """By scope, the conditionals and the loops of unknown count. At each, a GPU waits for the host."""
    moved_bytes: float = 0
    """The traffic to and from the device's memory, if each kernel reads and writes its arrays once."""

    @property
    def bytes_by_collective(self) -> dict[str, int]:
        totals = Counter[str]()
        for collective in self.collectives:
            totals[collective.kind] += round(collective.sent_bytes)
        return dict(totals)


class _Instruction(NamedTuple):
    name: str
    inputs: list[str]
    opcode: str
    results: list[Array]
    operands: list[Array]
    attributes: str

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def scope(self) -> str:
        return self.find(r'op_name="([^"]*)"')


def count_work(hlo: str, devices: int) -> Work:
    """Each branch of a conditional counts. A loop counts once if neither XLA nor a `trips_scope` knows its trips."""
    entry = re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[0]
    work = Work()
    computations = _parse(hlo)
    for instruction, count, is_fused in _executed(computations, entry, 1):
        scope, kind = instruction.scope, instruction.opcode.removesuffix("-start")
        flops = count * _flops(instruction)
        work.flops += flops
        work.recomputed_flops += flops * ("rematted_computation" in scope)
        work.kernels.update(re.findall(r"kernel=([^/();]+)", scope))
        work.stand_ins.update(re.findall(r"stand_in=([^/();]+)", scope))
        if kind == "conditional" or (kind == "while" and "known_trip_count" not in instruction.attributes):
            work.host_waits[scope] += round(count)
        if not (is_fused or kind in _WITHOUT_KERNEL or kind.endswith("-done")):
            work.moved_bytes += count * _moved_bytes(instruction, computations)
        if kind in (*_RING_PASSES, "collective-permute"):
            work.collectives.append(_collective(kind, instruction, count, devices))
    return work


def _parse(hlo: str) -> dict[str, list[_Instruction]]:
    computations: dict[str, list[_Instruction]] = {}
    results: dict[str, list[Array]] = {}
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            instructions = computations[header[1]] = []
        elif found := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = found.groups()
            results[name] = [Array(dtype, _numbers(sizes)) for dtype, sizes in _ARRAY.findall(result)]
            inputs = re.findall(r"%([^\s,]+)", operands)
            arrays = [array for operand in inputs for array in results.get(operand, ())]
            instructions.append(_Instruction(name, inputs, opcode, results[name], arrays, attributes))
    return computations


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _executed(
    computations: dict[str, list[_Instruction]], name: str, count: float, is_fused: bool = False
) -> Iterator[tuple[_Instruction, float, bool]]:
    for instruction in computations[name]:
        yield instruction, count, is_fused
        if instruction.opcode.endswith(("-done", "-update")):
            continue
        branches = re.findall(r"%([^\s,]+)", instruction.find(r"branch_computations=\{(.*?)\}"))
        for called in (*_CALLED.findall(instruction.attributes), *branches):
            inside = is_fused or instruction.opcode not in _WITHOUT_KERNEL
            yield from _executed(computations, called, count * _trips(instruction), inside)


def _trips(instruction: _Instruction) -> float:
    if instruction.opcode != "while":
        return 1
    known = instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
    return float(known or instruction.find(r'trips=([\d.]+)\)*/while"') or 1)


def _moved_bytes(instruction: _Instruction, computations: dict[str, list[_Instruction]]) -> float:
    if instruction.opcode == "custom-call" and (stated := re.findall(r"bytes=(\d+)", instruction.scope)):
        return int(stated[-1])
    if not instruction.opcode.startswith("fusion"):
        operands, results = (sum(x.nbytes for x in side) for side in (instruction.operands, instruction.results))
        if instruction.opcode in _UPDATES:
            return 2 * (operands - results)
        return 2 * results if instruction.opcode in _READS_PART else operands + results
    fused = computations[instruction.find(r"calls=%([^\s,]+)")]
    updates = [inner for inner in fused if inner.opcode in _UPDATES]
    written = sum(x.nbytes for x in fused[-1].results) - sum(x.nbytes for inner in updates for x in inner.results)
    written += sum(x.nbytes for inner in updates for x in inner.operands[1:])
    return max(written, 0) + sum(_read_bytes(inner, fused) for inner in fused if inner.opcode == "parameter")


def _read_bytes(source: _Instruction, fused: list[_Instruction]) -> float:
    """Count what a fusion reads of an array. It may only take a slice, or update it in place."""
    whole, read = sum(array.nbytes for array in source.results), 0.0
    for user in (inner for inner in fused if source.name in inner.inputs):
        if user.inputs[0] != source.name or user.opcode not in (*_READS_PART, *_UPDATES, *_KEEPS_SIZE):
            return whole
        if user.opcode in _KEEPS_SIZE:
            read += whole * _read_bytes(user, fused) / (user.results[0].nbytes or 1)
        elif user.opcode in _READS_PART:
            read += user.results[0].nbytes
    return min(read, whole) if read or source is not fused[-1] else whole


def _flops(instruction: _Instruction) -> float:
    target = instruction.find(r'custom_call_target="([^"]*)"')
    if instruction.opcode == "dot" or target.startswith("__cublas"):
        contracted = _numbers(instruction.find(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]'))
        depth = math.prod(instruction.operands[0].shape[axis] for axis in contracted)
        return 2 * depth * math.prod(instruction.results[0].shape)
    if instruction.opcode == "custom-call" and (stated := re.findall(r"flops=(\d+)", instruction.scope)):
        # JAX makes cuDNN's backward call, which therefore has the scope of the forward call.
        return int(stated[-1]) * (BACKWARD_FLOPS_RATIO if "Backward" in target else 1)
    return 0


def _collective(kind: str, instruction: _Instruction, count: float, devices: int) -> Collective:
    arrays = instruction.operands
    if kind == "ragged-all-to-all":  # One of its two buffers has room for uneven routing.
        arrays = [min(arrays[:2], key=lambda array: array.nbytes)]
    if kind == "all-gather":
        arrays = instruction.results[-len(arrays) :]
    return Collective(kind, arrays, _group_size(instruction) or devices, count, instruction.scope)


def _group_size(instruction: _Instruction) -> int:
    """Groups are listed, or the rows of a reshaped range, or named axes of a mesh."""
    if listed := instruction.find(r"replica_groups=\{\{(.*?)\}"):
        return len(_numbers(listed))
    if shape := instruction.find(r"replica_groups=\[(.*?)\]<="):
        return _numbers(shape)[-1]
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", instruction.find(r"replica_groups=mesh\[(.*?)\]")))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", instruction.find(r"replica_groups=mesh\[.*?\{(.*?)\}"))
    return math.prod(int(part or sizes[name]) for name, part in axes) if axes else 0
