"""The merged vocabulary, and aligning each input's embedding rows to it."""

import json
from collections.abc import Sequence
from functools import cache

import numpy as np
from tokenizers import AddedToken, Tokenizer

from elm.config import ModelConfig
from elm.errors import CheckpointError, ConfigError
from elm.merging import recipe
from elm.merging.inputs import MergeInput, MergeInputs
from elm.merging.operands import wide


class Vocabulary:
    """`tokenizer` is the `owner`'s, with the tokens that the merge adds."""

    def __init__(self, config: recipe.Tokenizer, checkpoints: MergeInputs, donor: MergeInput) -> None:
        self._tokenizer_of = cache(_open_tokenizer)
        self.ids_of = cache(lambda checkpoint: self._tokenizer_of(checkpoint).get_vocab())
        inputs, is_union = list(checkpoints.opened.values()), config.source == "union"
        self.owner = donor if is_union or config.source == "base" else checkpoints[config.source]
        content = json.loads(self._tokenizer_of(self.owner).to_str())
        if is_union:
            content["added_tokens"] = [
                token for token in content["added_tokens"] if token["id"] < _embedding_rows(donor)
            ]
        self.tokenizer = Tokenizer.from_str(json.dumps(content))
        self.tokenizer.add_tokens(self._new_tokens(inputs) if is_union else [])
        wanted = config.tokens or {}
        self.tokenizer.add_tokens([text for text in wanted if self.tokenizer.token_to_id(text) is None])
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        self.tokens = max(self.ids.values()) + 1
        self.size = self.tokens + -self.tokens % (config.pad_to_multiple_of or 1)
        self._places = {checkpoint: self._places_in(checkpoint) for checkpoint in inputs}
        self._fillers = [
            (self.ids[text], token.force, self._filler(text, token.source, checkpoints))
            for text, token in wanted.items()
            if token.source is not None
        ]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Check that each filler has a row for this tensor."""
        for model, row in (filler for _, _, filler in self._fillers if filler):
            if (found := model.info(model.find(name)).shape)[1:] != shape[1:]:
                raise CheckpointError(f"{name} has the shape {list(found)} in {model.name}, so its rows do not fit.")
            if row >= found[0]:
                raise CheckpointError(f"{name} in {model.name} has no row {row}, which tokenizer.tokens names.")

    def aligned(
        self, name: str, owners: Sequence[MergeInput], matrices: Sequence[np.ndarray], base: MergeInput | None
    ) -> list[np.ndarray]:
        """Return each owner's matrix with a row for every token of the result."""
        places = [self._places[owner] for owner in owners]
        has = np.array([(place >= 0) & (place < len(matrix)) for place, matrix in zip(places, matrices, strict=True)])
        padded = [np.pad(place, (0, self.size - self.tokens)) for place in places]
        results = [matrix.take(place, axis=0, mode="clip") for place, matrix in zip(padded, matrices, strict=True)]
        gaps = np.flatnonzero(~has.all(0))
        known = has[:, gaps].reshape(len(matrices), -1, *[1] * (matrices[0].ndim - 1))
        rows = np.where(known, [wide(result[gaps]) for result in results], 0)
        fill = rows.sum(0) / np.maximum(known.sum(0), 1).astype(rows.dtype)
        if base in owners:
            fill = np.where(known[owners.index(base)], rows[owners.index(base)], fill)
        chosen = [
            (index, force, filler[0].read(filler[0].find(name))[filler[1]].copy() if filler else 0)
            for index, force, filler in self._fillers
        ]
        for result, present in zip(results, has, strict=True):
            result[gaps[~present[gaps]]] = fill[~present[gaps]]
            for index, force, row in chosen:
                if force or not present[index]:
                    result[index] = row
            if self.size > self.tokens:
                result[self.tokens :] = wide(result[: self.tokens]).mean(0, np.float64)
        return results

    def _new_tokens(self, inputs: Sequence[MergeInput]) -> list[AddedToken]:
        """Return the tokens to add: regular before added ones, each in the order of the models and then of ids."""
        have = self.tokenizer.get_vocab()
        regular: dict[str, AddedToken] = {}
        added: dict[str, AddedToken] = {}
        for checkpoint in inputs:
            extras, size = self._tokenizer_of(checkpoint).get_added_tokens_decoder(), _embedding_rows(checkpoint)
            for text, index in sorted(self.ids_of(checkpoint).items(), key=lambda item: item[1]):
                if text not in have and index < size:
                    (added if index in extras else regular).setdefault(text, extras.get(index, AddedToken(text)))
        return [*(token for text, token in regular.items() if text not in added), *added.values()]

    def _places_in(self, checkpoint: MergeInput) -> np.ndarray:
        places, ids = np.full(self.tokens, -1), self.ids_of(checkpoint)
        places[list(self.ids.values())] = [ids.get(text, -1) for text in self.ids]
        return places

    def _filler(
        self, text: str, source: str | recipe.Filler, checkpoints: MergeInputs
    ) -> tuple[MergeInput, int] | None:
        """Return the model and row that a token takes, or None for zeros."""
        if isinstance(source, str):
            source = recipe.Filler(kind="model_token", model=source, token=text)
        if source.kind == "zero":
            return None
        checkpoint = checkpoints[str(source.model)]
        row = source.token_id if source.token is None else self.ids_of(checkpoint).get(source.token)
        if row is None:
            raise ConfigError(f"takes {text} from {checkpoint.name}, which has no {source.token}.", "tokenizer.tokens")
        return checkpoint, row


def _embedding_rows(checkpoint: MergeInput) -> int:
    return checkpoint.info(checkpoint.find("embed_tokens.weight")).shape[0]


def _open_tokenizer(checkpoint: MergeInput) -> Tokenizer:
    repository = checkpoint.repository
    if "tokenizer.json" not in repository.files:
        from elm.data.tokenizer import VOCABULARY_FILES
        from elm.formats.tokenizer import load_tokenizer

        if not VOCABULARY_FILES & repository.files:
            raise CheckpointError(f"{repository.name} has no tokenizer. Add one, or remove `tokenizer` from the file.")
        return load_tokenizer(ModelConfig(name_or_path=repository.name, revision=repository.revision)).backend_tokenizer
    path = repository.path("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The tokenizers library raises bare exceptions.
        raise CheckpointError(f"{path} cannot be loaded: {error}.") from error
    # transformers adds these when it loads the tokenizer, and some checkpoints list them nowhere else.
    listed = repository.read_optional_json("tokenizer_config.json").get("added_tokens_decoder", {})
    missing = [listed[index] for index in sorted(listed, key=int) if tokenizer.id_to_token(int(index)) is None]
    tokenizer.add_tokens([AddedToken(**token) for token in missing])
    return tokenizer
