"""The finished layers of a calibration, kept so that a killed one resumes and a repeated one is not done again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import safetensors.numpy

from elm.console import notice, notice_once
from elm.data import Batch
from elm.errors import CheckpointError
from elm.files import cache_directory, checksum, read_checked, write_checked
from elm.formats.quantized import stored_parts
from elm.formats.source import TensorSource, fingerprint
from elm.models.base import Model
from elm.models.quantizer import plan_of
from elm.parallel.hosts import on_any_host
from elm.quant.packed import Packed

_PACKAGE = Path(__file__).parents[1]
_CODE = "quant/*.py", "layers/**/*.py", "models/**/*.py", "builders/calibration*.py"


class CalibrationCache:
    """One file names the layers that keep more bits, and one for each layer has its packed bytes as safetensors."""

    def __init__(self, model: Model, source: TensorSource, model_fingerprint: str, samples: Sequence[Batch]) -> None:
        runtime, mesh = model.runtime, model.runtime.layout.mesh
        key = [
            model_fingerprint,
            fingerprint(source),
            [[checksum(array.tobytes()), array.shape] for batch in samples for _, array in sorted(batch.items())],
            {path: [scheme.format.name, scheme.block_size] for path, scheme in plan_of(model).items()},
            [str(runtime.dtype), str(runtime.param_dtype), runtime.precision, runtime.attention],
            [runtime.use_kernel, runtime.cpu_kernels, runtime.int8_activations],
            [dict(mesh.shape), mesh.devices.flat[0].device_kind, jax.__version__],
            [checksum(path.read_bytes()) for pattern in _CODE for path in sorted(_PACKAGE.glob(pattern))],
        ]
        self.folder = cache_directory("calibration") / checksum(key)[:32]

    def read_widened(self) -> list[str] | None:
        """Return the paths of the layers that were given more bits."""
        return None if (content := self._read("widened")) is None else json.loads(content)

    def write_widened(self, paths: Sequence[str]) -> None:
        self._write("widened", json.dumps(paths).encode())

    def read(self, layer: int, stacks: Mapping[str, Packed]) -> dict[str, Packed] | None:
        """Return the layer's weights, in the formats of `stacks`."""
        if (content := self._read(str(layer))) is None:
            return None
        tensors = safetensors.numpy.load(content)
        return {
            path: jax.tree.unflatten(
                jax.tree.structure(stack),
                [tensors[path + ending].view(part.dtype) for ending, part in stored_parts(stack).items()],
            )
            for path, stack in stacks.items()
        }

    def write(self, layer: int, weights: Mapping[str, Packed]) -> None:
        parts = {path + ending: part for path in weights for ending, part in stored_parts(weights[path]).items()}
        in_bytes = {name: part.copy().view("uint8") for name, part in parts.items()}
        self._write(str(layer), safetensors.numpy.save(in_bytes))

    def _read(self, name: str) -> bytes | None:
        """It is None unless every host has the file intact."""
        content = read_checked(self.folder / name)
        if content is None and (self.folder / name).is_file():
            notice(f"{self.folder / name} is damaged, so that part is calibrated again.")
        return None if on_any_host(content is None) else content

    def _write(self, name: str, content: bytes) -> None:
        try:
            write_checked(self.folder / name, content)
        except CheckpointError as error:
            notice_once(f"The calibration cannot be kept in {self.folder}, so it cannot resume: {error.__cause__}.")
