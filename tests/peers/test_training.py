import numpy as np
import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import elm
from tests.checkpoints import write_llama
from tests.training_runs import IDS, logged, model_of, run_config

pytestmark = pytest.mark.usefixtures("one_device")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def peer_logits(model):
    return model(torch.tensor(IDS)).logits.detach().numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    ],
)
def test_tiny_logits(tmp_path, changes):
    folder = write_llama(tmp_path, **changes)
    np.testing.assert_allclose(model_of(folder)(IDS).logits, peer_logits(peer(folder)), atol=1e-4)


def test_smollm2_logits():
    name = "HuggingFaceTB/SmolLM2-135M"
    np.testing.assert_allclose(model_of(name)(IDS).logits, peer_logits(peer(name)), atol=1e-3)


def test_ten_adamw_steps_give_pytorchs_losses_and_transformers_loads_the_result(llama, chats, tmp_path):
    settings = (
        "trainer={max_training_steps: 10, weight_decay: 0.1, packing: false, report_to: [tensorboard]}",
        "trainer={warmup_ratio: 0.15, min_learning_rate_ratio: 0.1}",
        "trainer={adam_beta1: 0.8, adam_beta2: 0.9, adam_epsilon: 1e-4}",
    )
    trainer = elm.build_trainer(run_config(llama, chats, tmp_path, *settings))
    trainer.train()

    model, losses = peer(llama), []
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.8, 0.9), eps=1e-4)
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 10, {"min_lr_rate": 0.1})
    for step in range(10):
        batch = {name: torch.tensor(array) for name, array in trainer._datasets.train[step].items()}
        ids = batch["input_ids"].long()
        loss = model(ids, attention_mask=batch["segment_ids"], labels=ids.where(batch["trained"], -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(logged(tmp_path), losses, atol=1e-4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    np.testing.assert_allclose([event.value for event in events.Scalars("train/loss")], losses, atol=1e-4)
    np.testing.assert_allclose(peer_logits(peer(tmp_path / "model")), trainer.model(IDS).logits, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template


def test_peft_loads_elms_adapter(llama, chats, tmp_path):
    trainer = elm.build_trainer(run_config(llama, chats, tmp_path, "trainer.lora={rank: 4, alpha: 12}"))
    trainer.train()
    for model in (peft.PeftModel.from_pretrained(peer(llama), tmp_path / "adapter"), peer(tmp_path / "model")):
        np.testing.assert_allclose(peer_logits(model), trainer.model(IDS).logits, atol=1e-4)


def test_elm_loads_pefts_adapter(llama, tmp_path):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], layers_to_transform=[1], use_rslora=True, init_lora_weights=False
    )
    model = peft.get_peft_model(peer(llama), config)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(model_of(llama, f"model.adapter={tmp_path}")(IDS).logits, peer_logits(model), atol=1e-4)
