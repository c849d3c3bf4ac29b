"""EasyDeL's checkpoints as a tensor source. `model_structure.json` holds a pickle, and is never opened."""

import numpy as np

from elm.errors import CheckpointError
from elm.formats.source import Index, SafetensorsSource, TensorInfo, TensorSource, require_finite, shard_files
from elm.hub import Repository

_INDEX = "tensorstore_index.json"
_PARAMETERS = "easydel-model.parameters"
_PARAMETERS_INDEX = f"{_PARAMETERS}.safetensors.index.json"


def open_easydel(repository: Repository) -> TensorSource | None:
    """Return the tensors under Hugging Face's names, or None if this is not an EasyDeL checkpoint."""
    if _INDEX in repository.files:
        stored: TensorSource = _ZarrSource(repository)
    elif _PARAMETERS_INDEX in repository.files:
        files = shard_files(repository, _PARAMETERS_INDEX)
        stored = SafetensorsSource(repository.name, map(repository.path, files))
    elif _PARAMETERS in repository.files:
        stored = SafetensorsSource(repository.name, [repository.path(_PARAMETERS)])
    else:
        return None
    return _AsHuggingFace(stored, tied=bool(repository.read_mapping("config.json").get("tie_word_embeddings")))


class _ZarrSource:
    def __init__(self, repository: Repository) -> None:
        import tensorstore

        index = repository.read_json(_INDEX)
        grouped = index.get("prefixes", {}).get("model")
        self.name, self._arrays = repository.name, {}
        # The loader reads a tensor in pieces, and without a cache each would decompress the whole chunk again.
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 2**29}})
        for path in (entry["path"] for entry in grouped or index.get("arrays", ())):
            files = {file: repository.path(file) for file in repository.files if file.rpartition("/")[0] == path}
            if f"{path}/.zarray" not in files:
                raise CheckpointError(f"{self.name} lacks {path}/.zarray, which {_INDEX} lists.")
            store = {"driver": "file", "path": str(files[f"{path}/.zarray"].parent)}
            # By default a missing chunk would read as zeros.
            spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
            name = path.removeprefix("model/" if grouped else "").replace("/", ".")
            try:
                self._arrays[name] = tensorstore.open(spec, read=True, context=context).result()
            except ValueError as error:
                raise CheckpointError(f"{self.name}: {path} is not a zarr array that can be read.") from error
        self.tensors = {name: TensorInfo(array.shape, array.dtype.numpy_dtype) for name, array in self._arrays.items()}

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        try:
            return require_finite(self._arrays[tensor][index].read().result(), tensor, self.name)
        except ValueError as error:
            raise CheckpointError(f"{self.name}: a chunk of {tensor} is missing or damaged. Fetch it again.") from error


class _AsHuggingFace:
    """Undoes EasyDeL's layout, which has kernels as [in, out] and a layer's experts in one array."""

    def __init__(self, stored: TensorSource, tied: bool) -> None:
        self.name, self._stored = stored.name, stored
        self._origins: dict[str, tuple[str, int | None, bool]] = {}
        self.tensors: dict[str, TensorInfo] = {}
        for name, (shape, dtype) in stored.tensors.items():
            path, _, leaf = name.removeprefix("params.").rpartition(".")
            if tied and path == "lm_head":
                continue
            flipped, ending = leaf == "kernel" and len(shape) > 1, "bias" if leaf == "bias" else "weight"
            for expert in range(shape[0]) if len(shape) == 3 else [None]:
                tensor = f"{path if expert is None else path.replace('.experts.', f'.experts.{expert}.')}.{ending}"
                self._origins[tensor] = name, expert, flipped
                self.tensors[tensor] = TensorInfo(shape[:-3:-1] if flipped else shape, dtype)

    def read(self, tensor: str, index: Index = ()) -> np.ndarray:
        name, expert, flipped = self._origins[tensor]
        if not flipped:
            return self._stored.read(name, index)
        index = (*index, slice(None), slice(None))[1::-1]
        if expert is None:
            return self._stored.read(name, index).T
        return self._stored.read(name, (slice(expert, expert + 1), *index))[0].T
