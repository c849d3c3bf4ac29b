"""Which command runs a test. Each table gives a test's name, and the cases that it does not apply to."""

import pytest

DECODERS = "llama", "gemma3_text", "qwen3_moe", "deepseek_v3", "qwen3_5_text", "nemotron_h"

# `make test` leaves these to `make test-slow`. Most start several processes, or train several runs.
SLOW = {
    "test_a_stopped_run_resumes_to_the_released_losses_and_logits": ("full", "qlora"),
    "test_a_seed_draws_the_released_weights": ("classifier",),
    "test_two_processes_train_as_one_and_survive_the_loss_of_either": (),
    "test_a_run_that_is_stopped_and_killed_ends_like_an_unbroken_one": (),
    "test_a_failed_write_stops_the_run_and_keeps_the_last_good_checkpoint": (),
    "test_an_earlier_step_is_the_model_of_a_run_that_ended_there": ("settings0",),
    "test_every_way_to_quantize_gives_the_rounded_models_logits": ("nf4",),
    "test_any_damage_gives_the_unbroken_run_or_names_the_file": ("0", "1", "2", "9"),
    "test_training_learns_the_transcripts_and_reports_wer": (),
    "test_grpo_raises_its_reward_and_resumes_exactly": (),
    "test_split_experts_give_the_single_device_loss_and_gradients": (),
    "test_a_run_with_dropout_differs_and_resumes_exactly": (),
    "test_it_shards_and_resumes_on_another_mesh": (),
    "test_distillation_from_a_quantized_teacher_on_another_mesh_lowers_the_held_out_kl": (),
    "test_exchange_in_bf16_with_offload_follows_one_cpu_and_resumes_without_it": (),
    "test_lora_trains_as_on_the_values_and_the_export_is_plain": (),
    "test_calibration_works_on_a_mesh": (),
    "test_calibration_brings_the_logits_nearer_to_the_originals": ("llama",),
    "test_optuna_from_the_file_gets_the_losses_and_a_rerun_repeats_no_trial": (),
}

# Only `make test-all` runs these. Most repeat for one more family what the named cases show.
EXHAUSTIVE = {
    "test_such_a_run_with_dropout_ends_the_same_if_it_is_killed": (),
    "test_a_sharded_run_that_trains_the_tower_has_the_losses_of_one_device": (),
    "test_ternary_aware_training_beats_quantizing_afterwards": (),
    "test_calibration_brings_the_logits_nearer_to_the_originals": ("llama", "mixtral"),
    # tests/peers
    "test_packed_examples_with_an_adapter_give_what_peft_gives_for_each_alone": (*DECODERS, "gpt2", "gpt_oss"),
    "test_bf16_is_as_near_to_fp32_as_transformers_own": ("llama", "deepseek_v3", "qwen3_5_text", "t5", "bert"),
    "test_cached_decoding_equals_uncached": (*DECODERS, "gpt2", "gpt_oss", "gemma4_text", "lfm2", "t5", "bart"),
    "test_packed_rows_give_transformers_loss_on_every_axis": ("deepseek_v3",),
    "test_greedy_tokens_after_rejected_drafts": ("qwen3_5_text", "gemma4_text", "t5"),
    "test_a_draft_model_of_the_family_is_always_right_about_itself": ("lfm2",),
    "test_it_serves_takes_lora_and_exports_unpacked": ("gptq-desc-act-qwen3_moe",),
    "test_the_engine_gives_the_processors_ids_and_the_same_greedy_tokens": ("smolvlm", "gemma3", "qwen3_vl"),
    "test_packed_rows_have_the_same_loss_and_peft_loads_the_adapter": ("qwen3_vl-True",),
    "test_peft_the_merged_model_and_the_reloaded_adapter_give_the_trained_logits": (
        "dora-rslora-table-head",
        "saved-regex-untied-rows",
        "experts",
    ),
    "test_other_kinds_of_layers": ("deepseek_v3-targets2",),
    "test_scores_equal_those_of_the_hugging_face_back_end": ("True",),
    "test_vit_trains_from_a_folder_for_each_class": ("True",),
    "test_a_published_embedder_matches": ("sentence-transformers/all-mpnet-base-v2",),
    "test_the_shared_files_train_as_they_are": ("preferences-dpo", "labelled_chats-kto"),
    # tests/gpu
    "test_training_wastes_no_memory_arithmetic_or_exchange": ("experts",),
    "test_decoding_copies_no_pool_and_multiplies_what_it_needs": ("latent", "mamba"),
    "test_an_objective_compiles": ("dpo",),
    "test_a_long_sequence_takes_little_beside_the_layers_inputs_and_offload_moves_those": (),
    "test_weights_are_gathered_while_products_run": (),
}


def mark(item):
    case = item.callspec.id.partition(" ")[0] if hasattr(item, "callspec") else None
    for marker, table in ((pytest.mark.slow, SLOW), (pytest.mark.exhaustive, EXHAUSTIVE)):
        if item.originalname in table and case not in table[item.originalname]:
            item.add_marker(marker)
