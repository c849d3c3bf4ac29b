import numpy as np
import pytest

from elm.data import Example, RowEncoder, Tokens

ROWS = [{"prompt": f"{number}?", "completion": "1" * (number * 7 % 90)} for number in range(41)]


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_has_every_example_once_in_a_new_order(load, texts, packing):
    batches = load(ROWS, packing=packing, shuffle_train_dataset=True, max_length=200, total_batch_size=6).train
    steps = batches.steps_per_epoch
    first, second = (texts(batches[epoch * steps + step] for step in range(steps)) for epoch in (0, 1))
    turn = "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{completion}<|im_end|>\n"
    assert first != second and sorted(first) == sorted(second) == sorted(turn.format(**row) for row in ROWS)
    assert sorted(texts(batches, trained=True)) == sorted(row["completion"] + "<|im_end|>" for row in ROWS)
    for batch in batches:
        assert batch["input_ids"].shape in ({(6, 200)} if packing else {(6, 64), (6, 128)})
        assert [array.dtype for array in batch.values()] == [np.int32] * 3 + [bool]
        for positions, segments in zip(batch["positions"], batch["segment_ids"], strict=True):
            real = [index for length in np.bincount(segments)[1:] for index in range(length)]
            assert positions[: len(real)].tolist() == real and not segments[len(real) :].any()


def test_no_label_crosses_between_packed_documents(load):
    batch = load([{"text": "12"}, {"text": "3"}], packing=True, max_length=6, total_batch_size=2).train[0]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 0], [0] * 6]
    assert batch["trained"].astype(int).tolist() == [[0, 1, 1, 0, 1, 0], [0] * 6]


def test_a_batch_depends_on_the_seed_the_step_and_the_product_alone(load):
    def batches(size, passes, seed=0):
        settings = {"total_batch_size": size, "gradient_accumulation_steps": passes, "seed": seed}
        return load(ROWS, shuffle_train_dataset=True, packing=True, max_length=128, **settings).train

    unbroken, resumed = batches(2, 1), batches(1, 2)
    seen = [unbroken[step] for step in range(60)]
    assert all(same(seen[step], resumed[step]) for step in (59, 3, 30))
    assert not same(seen[3], batches(2, 1, seed=1)[3])


def test_sample_prompts(load, tokenizer):
    prompts = load(ROWS, packing=True, shuffle_train_dataset=True).train.sample_prompts(2)
    questions = [[{"role": "user", "content": row["prompt"]}] for row in ROWS[:2]]
    assert prompts == tokenizer.apply_chat_template(questions, add_generation_prompt=True, return_dict=False)


def test_examples_of_several_sequences_and_scalars(load):
    def encode(row, chat, max_length):
        yield Example(tuple(Tokens(np.array(ids), np.ones(len(ids), bool)) for ids in row["ids"]), row)

    rows = [{"ids": [[5, 6], [7]], "label": 0.5}, {"ids": [[8]], "label": True}]
    encoder = RowEncoder("pairs", encode, fields=(), scalars=("label",))
    batches = load(rows, encoder=encoder, packing=True, total_batch_size=3).train
    assert batches[0]["input_ids"][:, :2].tolist() == [[5, 6], [7, 0], [8, 0], [0, 0], [0, 0], [0, 0]]
    assert batches[0]["label"].tolist() == [0.5, 0.5, 1, 1, 0, 0]
    assert batches.values(0) == rows
