"""`python -m benchmarks.gpu_plans [CASE...]`: `elm plan` on real sizes. It needs the `cuda` extra."""

import json
import subprocess
import sys
from typing import Any

from benchmarks.harness import shared_file

_QLORA = "recipes/llama_8b_qlora_24gb.yaml"
_ONE_ROW = "trainer.total_batch_size=1", "trainer.gradient_accumulation_steps=1"
# The devices, the model's shape, the recipe, and overrides
CASES = {
    "llama_1b": ("1xH100", "llama-1b", "recipes/llama_1b_one_gpu.yaml"),
    "llama_70b": ("64xH100", "llama-70b", "recipes/llama_70b_pod.yaml"),
    "mixtral": ("32xH100", "mixtral-8x7b", "recipes/mixtral_pod.yaml"),
    "qwen3_moe": ("8xH100", "qwen3-30b-a3b", "recipes/qwen3_moe_lora.yaml"),
    "qlora": ("1x24GB", "llama-8b", _QLORA),
    "qlora_32k": ("1xH100", "llama-8b", _QLORA, *_ONE_ROW, "trainer.max_length=32768"),
    "qlora_78k": ("1xH100", "llama-8b", _QLORA, *_ONE_ROW, "trainer.max_length=78000", "trainer.offload=[activations]"),
}


def plan(devices: str, shape: str, recipe: str, *options: str) -> dict[str, Any]:
    model = f"model.name_or_path={shared_file(f'gpu/shapes/{shape}')}"
    command = [sys.executable, "-m", "elm", "plan", recipe, model, "data.train=null", "data.eval=null", *options]
    return json.loads(
        subprocess.run([*command, "--devices", devices, "--json"], stdout=subprocess.PIPE, check=True).stdout
    )


def main() -> None:
    for name in sys.argv[1:] or CASES:
        facts, estimate = plan(*CASES[name]), plan(*CASES[name], "--estimate")
        used, available, estimated, sent = (
            size / 1e9
            for size in (
                facts["bytes_per_device"],
                facts["device_bytes"],
                estimate["bytes_per_device"],
                facts["collective_bytes"],
            )
        )
        executed = (facts["flops"] - facts["recomputed_flops"]) / facts["model_flops"]
        print(f"{name}: {used:.1f} of {available:.1f} GB, estimated {estimated:.1f}; sends {sent:.0f} GB")
        print(f"  {executed:.2f} of the model's FLOPs, recomputation aside; {', '.join(facts['kernels'])}", flush=True)


if __name__ == "__main__":
    main()
