"""How well documents suit a query: a cross-encoder's score of each pair, or an embedder's cosine similarity."""

from collections.abc import Sequence

import numpy as np

from elm.errors import RequestError
from elm.infer.inputs import Encoded, InputReader
from elm.models.description import Description
from elm.models.detection import REGRESSION
from elm.models.sentence_transformers import score_activation


def read_candidates(
    reader: InputReader, description: Description, query: str, documents: Sequence[str], cut_at: int | None = None
) -> list[Encoded]:
    """For an embedder the query comes first. With `cut_at`, a longer input loses the end of its document."""
    if isinstance(documents, str) or not documents or not all(isinstance(text, str) for text in (query, *documents)):
        raise RequestError("Reranking takes a query and a list of documents, all of them texts.", "documents")
    if description.task == "embedding":
        prompts = [reader.settings.query_prompt, *[reader.settings.document_prompt] * len(documents)]
        return [reader.read_texts([a + b], cut_at) for a, b in zip(prompts, (query, *documents), strict=True)]
    if not description.is_decoder and (description.task != "sequence-classification" or len(description.labels) != 1):
        raise RequestError("Reranking needs an embedder, or a classifier with one label.")
    return [reader.read_pair(query, document, cut_at) for document in documents]


def relevance(description: Description, outputs: np.ndarray) -> np.ndarray:
    if description.task == "embedding":
        vectors = outputs / np.linalg.norm(outputs, axis=1, keepdims=True).clip(1e-12)
        return vectors[1:] @ vectors[0]
    usual = "Identity" if description.config.get("problem_type") == REGRESSION else "Sigmoid"
    name, logits = score_activation(description.repository, description.config) or usual, outputs[:, 0]
    if name.endswith("Identity"):
        return logits
    if name.endswith("Sigmoid"):
        return np.exp(-np.logaddexp(0, -logits))
    raise RequestError(f"The checkpoint passes its scores through {name}. elm computes Identity and Sigmoid.")
