"""PyTorch at its best: transformers' models, compiled, with flash attention, fused AdamW and CUDA graphs."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.cases import LONG, LORA, SHORT, STEPS, TINY, WARM_UPS, Work

_DEVICE = "cpu" if TINY else "cuda"
# On a CPU it is enough that the graphs trace.
_BACKEND = "eager" if TINY else "inductor"


def measure(work: Work) -> dict[str, Any]:
    transformers.AttentionInterface.register("unmasked", _attend)
    torch.set_default_device(_DEVICE)
    config = transformers.AutoConfig.for_model(**work.model)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="unmasked", dtype=torch.bfloat16)
    torch.set_default_device(None)
    # cuDNN is the faster on long rows. Flash attention splits a long cache over the multiprocessors.
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(backends[::-1] if work.kind == "decode" else backends, set_priority=True):
        figures = _decode(work, model.eval()) if work.kind == "decode" else _train(work, model.train())
    return (
        figures | ({} if TINY else {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}) | {"torch": torch.__version__}
    )


def _attend(_: Any, query: Any, key: Any, value: Any, *__: Any, scaling: float, **___: Any) -> tuple[Any, None]:
    """Under `torch.compile`, transformers' own SDPA builds a mask, which rules flash attention out."""
    is_causal = query.shape[2] > 1
    output = functional.scaled_dot_product_attention(
        query, key, value, is_causal=is_causal, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


def _seconds(step: Callable[[], Any], steps: int) -> float:
    """Return the mean time of a step. The host waits for the device only before the first and after the last."""
    for count in (WARM_UPS, steps):
        began = time.perf_counter()
        for _ in range(count):
            result = step()
        result.cpu()
    return (time.perf_counter() - began) / steps


def _train(work: Work, model: Any) -> dict[str, float]:
    """The optimizer holds fp32 copies of the bf16 weights. Autocast would leave the experts' products in fp32."""
    if work.lora:
        import peft

        lora = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules=r".*_proj")
        model = peft.inject_adapter_in_model(lora, model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = torch.optim.AdamW(masters, lr=1e-6, weight_decay=0, fused=True)
    # Equal layers share one compiled program.
    for module in (*model.model.layers, model.model.norm):
        module.compile(backend=_BACKEND)
    ids = torch.randint(work.model["vocab_size"], (work.rows, work.length + 1), device=_DEVICE)

    @torch.compile(backend=_BACKEND)
    def loss_of(hidden: Any) -> Any:
        return functional.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), ids[:, 1:].flatten())

    def step() -> Any:
        loss = loss_of(model.model(ids[:, :-1], use_cache=False).last_hidden_state)
        loss.backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            torch._foreach_copy_([master.grad for master in masters], [weight.grad for weight in weights])
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()
        return loss

    return {"rate": work.rows * work.length / _seconds(step, STEPS)}


@torch.no_grad()
def _decode(work: Work, model: Any) -> dict[str, float]:
    """Each step attends to a whole static cache of random values, as long as elm's sequences are on average."""
    config, steps = model.config, LONG - SHORT
    cache = transformers.StaticCache(config=config, max_cache_len=work.context)
    shape = work.rows, config.num_key_value_heads, work.context - WARM_UPS - steps, config.head_dim
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, *shape, dtype=torch.bfloat16, device=_DEVICE), layer)
    tokens = torch.randint(config.vocab_size, (work.rows, 1), device=_DEVICE)
    # For one sequence, this tuning gives products with a vector that are faster than cuBLAS's.
    options = None if TINY else {"triton.cudagraphs": True, "coordinate_descent_tuning": work.rows == 1}

    @torch.compile(backend=_BACKEND, fullgraph=True, options=options)
    def next_tokens(tokens: Any) -> Any:
        return model(tokens, past_key_values=cache, use_cache=True).logits.argmax(-1)

    def step() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tokens.copy_(next_tokens(tokens))

    seconds = _seconds(step, steps)
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise SystemExit("PyTorch did not use CUDA graphs, so it was not at its best.")
    return {"rate": work.rows / seconds, "step_ms": 1000 * seconds}
