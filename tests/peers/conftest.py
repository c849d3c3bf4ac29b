"""Some slow checks repeat for every family. `make test-peers` runs each on a few, and `make test-peers-all` on all."""

import pytest

_DECODERS = "llama", "gemma3_text", "qwen3_moe", "deepseek_v3", "qwen3_5_text", "nemotron_h"
SAMPLES = {
    "test_packed_examples_with_an_adapter_give_what_peft_gives_for_each_alone": (*_DECODERS, "gpt2", "gpt_oss", "lfm2"),
    "test_bf16_is_as_near_to_fp32_as_transformers_own": (*_DECODERS, "t5", "bert"),
    "test_packed_rows_give_transformers_loss_on_every_axis": ("qwen3_5_text", "deepseek_v3"),
    "test_greedy_tokens_after_rejected_drafts": ("qwen3_5_text", "gemma4_text", "gpt_oss", "falcon_h1", "t5"),
    "test_a_draft_model_of_the_family_is_always_right_about_itself": ("lfm2", "deepseek_v3", "t5"),
    "test_it_serves_takes_lora_and_exports_unpacked": ("nf4-double-qwen3_next", "gptq-desc-act-qwen3_moe"),
}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        sample = SAMPLES.get(item.originalname)
        if sample and item.callspec.id.split()[0] not in sample:
            item.add_marker(pytest.mark.exhaustive)
