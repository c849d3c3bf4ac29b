"""What four bits cost: `python -m benchmarks.quality [CONTESTANT ...]` prints bytes, KL divergence and perplexity.

Every contestant scores the same windows against the same reference, which is llama.cpp on the bf16 weights. Those that
calibrate do so on the same samples of Alpaca. `llama-imatrix` and `llama-quantize` are sought in `LLAMA_CPP_BIN`, or
else on `PATH`. Tokens, reference and GGUF files are kept beside the other benchmarks' models.
"""

import argparse
import inspect
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.engines import gguf_file, load_llama, model_file, prepare_gguf
from benchmarks.harness import LARGE, shared_file

WINDOWS, LENGTH, SAMPLES = 8, 512, 16
Scorer = tuple[int, Callable[[np.ndarray], np.ndarray]]
"""The bytes of a model's weights, and the function from a window's tokens to its logits."""


def texts() -> dict[str, str]:
    code = "".join(map(inspect.getsource, (textwrap, argparse)))
    return {"wikitext": shared_file("data/wikitext2_test.txt").read_text(), "python": code}


def calibration() -> list[str]:
    data = shared_file("data/alpaca_en.json").resolve()
    return [f"quantization.calibration.data={data}", f"quantization.calibration.samples={SAMPLES}"]


def run_llama(program: str, *arguments: object) -> None:
    command = [str(Path(os.environ.get("LLAMA_CPP_BIN", ""), program)), *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def importance_matrix(model: str) -> Path:
    """Run `llama-imatrix` on the text of elm's samples, which starts again where they have padding to fill."""
    import elm
    from elm.builders.model import resolve_model

    if not (matrix := gguf_file(model, "imatrix")).exists():
        plan = resolve_model(elm.load_config(model, "quantization=int4", *calibration()))
        ids = np.concatenate([batch["input_ids"][batch["segment_ids"] != 0] for batch in plan.calibration])
        text = matrix.with_suffix(".txt")
        text.write_text(plan.load_chat().tokenizer.decode(np.resize(ids, (SAMPLES + 1) * LENGTH).tolist()))
        options: tuple[object, ...] = "-c", LENGTH, "-b", LENGTH, "--chunks", SAMPLES, "--parse-special", "--no-ppl"
        options += "-fa", "off", "-ctk", "f32", "-ctv", "f32"  # A generic build is slow in f16.
        options += "--output-frequency", 2 * SAMPLES  # An interrupted run must leave no partial matrix.
        run_llama("llama-imatrix", "-m", gguf_file(model, "BF16"), "-f", text, "-o", matrix, *options)
    return matrix


def in_llama(name: str, kind: str) -> Scorer:
    model = load_llama(name, kind, n_ctx=LENGTH, logits_all=True)

    def logits(tokens: np.ndarray) -> np.ndarray:
        model.reset()
        model.eval(tokens.tolist())
        return model.scores[: len(tokens)]

    return gguf_file(name, kind).stat().st_size, logits


def llama_quantized(model: str, *, calibrated: bool) -> Scorer:
    kind = "Q4_K_M-imatrix" if calibrated else "Q4_K_M"
    if not calibrated:
        prepare_gguf(model, kind)
    elif not (file := gguf_file(model, kind)).exists():
        run_llama("llama-quantize", "--imatrix", importance_matrix(model), gguf_file(model, "BF16"), file, "Q4_K_M")
    return in_llama(model, kind)


def elm_exported(model: str, *, calibrated: bool) -> Scorer:
    file = gguf_file(model, "elm-Q4_K_M")
    file.unlink(missing_ok=True)
    export = ["export", model, *(calibration() if calibrated else []), "--gguf-type", "q4_k_m", "--out", str(file)]
    subprocess.run([sys.executable, "-m", "elm", *export], check=True)
    return in_llama(model, "elm-Q4_K_M")


def in_elm(model: str, *settings: str, calibrated: bool = False) -> Scorer:
    import jax

    import elm
    from elm.models.quantizer import size_of

    built = elm.build_model(elm.load_config(model, *settings, *(calibration() if calibrated else [])))
    forward = jax.jit(lambda built, tokens: built(tokens[None]).logits[0])
    return size_of(built), lambda tokens: np.asarray(forward(built, tokens), np.float32)


CONTESTANTS: dict[str, Callable[[str], Scorer]] = {
    "llama.cpp": partial(llama_quantized, calibrated=False),
    "llama.cpp-calibrated": partial(llama_quantized, calibrated=True),
    "int4-nearest": lambda model: in_elm(model, "quantization=int4", "quantization.rounding=nearest"),
    "int4": lambda model: in_elm(model, "quantization=int4"),
    "int4-calibrated": lambda model: in_elm(model, "quantization=int4", calibrated=True),
    "gguf": partial(elm_exported, calibrated=False),
    "gguf-calibrated": partial(elm_exported, calibrated=True),
}


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Leave out the last position, whose next token is outside the window."""
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def reference(model: str, name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a text's windows and their log-probabilities. Both are kept, since Python's source differs by version."""
    tokens, scores = (model_file(model, f"{name}-{count}-{part}.npy") for part in ("tokens", "reference"))
    if not tokens.exists():
        from tokenizers import Tokenizer

        from elm.formats.checkpoint import open_checkpoint

        prepare_gguf(model, "BF16")
        tokenizer = Tokenizer.from_file(str(open_checkpoint(model, None).path("tokenizer.json")))
        windows = np.reshape(tokenizer.encode(texts()[name]).ids[: count * LENGTH], (count, LENGTH))
        _, logits = in_llama(model, "BF16")
        np.save(scores, [log_probabilities(logits(window)) for window in windows])
        np.save(tokens, windows)
    return np.load(tokens), np.load(scores, mmap_mode="r")


def mean_loss(scores: np.ndarray, window: np.ndarray) -> float:
    return -scores[np.arange(len(scores)), window[1:]].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CONTESTANTS)}; by default all")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--windows", type=int, default=WINDOWS, help="of each text; the shorter one fills about 40")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CONTESTANTS.keys():
        parser.error(f"There is no contestant {min(unknown)}.")
    references = {name: reference(arguments.model, name, arguments.windows) for name in texts()}
    for name in arguments.names or CONTESTANTS:
        size, logits = CONTESTANTS[name](arguments.model)
        for text, (windows, exact) in references.items():
            figures = []
            for window, wanted in zip(windows, exact, strict=True):
                scores = log_probabilities(logits(window))
                divergence = (np.exp(wanted) * (wanted - scores)).sum(-1).mean()
                figures.append([divergence, mean_loss(scores, window), mean_loss(wanted, window)])
            divergence, loss, exact_loss = np.mean(figures, axis=0)
            error = np.std(figures, axis=0, ddof=1)[0] / np.sqrt(len(windows))
            print(
                f"{name:22} {size / 1e6:7,.0f} MB  {text:9} KL {divergence:.4f} ± {error:.4f}  "
                f"perplexity {np.exp(loss):.3f}, where bf16 has {np.exp(exact_loss):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
