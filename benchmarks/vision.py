"""LoRA on a vision-language model beside transformers and PEFT. The tower is frozen, and runs in every step."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import MODEL, Case, Figures, training_dtype

STEPS, ROWS = 3, 4
PROCESSOR = {"do_image_splitting": False}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_rows(folder: Path) -> list[dict[str, Any]]:
    """Photo-sized images, with replies of 10 to 200 words."""
    from PIL import Image

    random, rows = np.random.default_rng(0), []
    for number, words in enumerate([10, 200, 40, 90] * STEPS):
        Image.fromarray(random.integers(256, size=(480, 640, 3), dtype=np.uint8)).save(path := folder / f"{number}.jpg")
        reply = " ".join(random.choice(["a", "red", "house", "stands", "by", "the", "river"], words))
        question = [{"type": "image"}, {"type": "text", "text": "Describe it."}]
        turns = [("user", question), ("assistant", [{"type": "text", "text": reply}])]
        rows.append({"images": [str(path)], "messages": [{"role": role, "content": parts} for role, parts in turns]})
    return rows


def elm_run() -> Figures:
    from unittest.mock import patch

    import elm

    marks: list[float] = []
    clock = patch("elm.train.monitor.Monitor.show", lambda *_: marks.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, clock, patch("elm.builders.trainer.export_model"):
        # After the first step, which compiles, both sides go through all rows once, in as many steps.
        trainer = {"total_batch_size": 1, "max_length": 704, "lora": {"rank": 16}, "save_directory": f"{folder}/run"}
        trainer |= {"max_training_steps": 1 + STEPS, "shuffle_train_dataset": False}
        model = {"name_or_path": MODEL, "processor_overrides": PROCESSOR}
        config = {"model": model, "loader": {"dtype": training_dtype()}, "trainer": trainer}
        run = elm.build_trainer(config, train_dataset=write_rows(Path(folder)))
        assert run._datasets.train.steps_per_epoch == STEPS
        run.train()
    return {"rate": 60 * ROWS * STEPS / (marks[-1] - marks[0])}


def peer_run() -> Figures:
    import peft
    import torch
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS, exclude_modules=r".*vision_model.*")
    model = peft.get_peft_model(model, adapter).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-5)
    marks = []
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder))
        for start in [0, *range(0, len(rows), ROWS)]:
            batch = rows[start : start + ROWS]
            texts = [processor.apply_chat_template(row["messages"]) for row in batch]
            images = [[Image.open(row["images"][0])] for row in batch]
            inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
            untrained = (inputs["attention_mask"] == 0) | (inputs["input_ids"] == processor.image_token_id)
            with torch.autocast("cpu", torch.bfloat16, enabled=training_dtype() == "bf16"):
                loss = model(**inputs, labels=inputs["input_ids"].masked_fill(untrained, -100), use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            marks.append(time.perf_counter())
    return {"rate": 60 * ROWS * STEPS / (marks[-1] - marks[0])}


CASES = {"lora": Case("images/min", elm_run, {"PEFT": peer_run}, model="HuggingFaceTB/SmolVLM-256M-Instruct")}
