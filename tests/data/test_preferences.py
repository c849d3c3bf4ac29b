import json

import pytest

import elm
from elm.data import Chat
from elm.data.preferences import PAIRS, RANKINGS, VERDICTS
from elm.errors import DataError

ASKED = {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tiny_chat(llama):
    return Chat(elm.build_tokenizer(str(llama)))


def texts(encoder, row, chat, max_length=128):
    """Of each example, each sequence's text and trained text."""
    decode = chat.tokenizer.decode
    examples = encoder.encode(row, chat, max_length)
    return [[(decode(ids), decode(ids[trained])) for ids, trained in example.sequences] for example in examples]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "chosen": "good", "rejected": ["bad"]},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
        {"prompt": "Q", "messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": BAD,
        },
    ],
)
def test_each_form_of_a_pair_gives_the_same_tokens(tiny_chat, row):
    expected = [(f"{PROMPT}{reply}<|im_end|>\n", f"{reply}<|im_end|>") for reply in ("good", "bad")]
    assert texts(PAIRS, row, tiny_chat) == texts(RANKINGS, row, tiny_chat) == [expected]
    assert texts(VERDICTS, row, tiny_chat) == [expected[:1], expected[1:]]


def test_only_what_is_judged_is_trained(tiny_chat):
    earlier = [ASKED, BAD, ASKED]
    (pair,) = texts(PAIRS, {"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}, tiny_chat)
    (verdict,) = texts(VERDICTS, {"messages": [*earlier, GOOD], "label": "TRUE"}, tiny_chat)
    (plain,) = texts(PAIRS, {"chosen": "1+1=2", "rejected": "1+1=3"}, tiny_chat)
    trained = [text.removesuffix("<|im_end|>") for _, text in (*pair, *verdict, *plain)]
    assert trained == ["good", "bad", "good", "2", "3"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"topic": "Q", "chosen": "A cat", "rejected": "A dog"}, "Some rows have no prompt"),
        ({"prompt": "", "chosen": "good", "rejected": "bad"}, "Some prompts are empty"),
        ({"prompt": "Q", "chosen": "", "rejected": "bad"}, "Some replies are empty"),
    ],
)
def test_a_gap_in_a_pair_is_noticed(load, capsys, row, message):
    load([row], encoder=PAIRS)
    assert message in capsys.readouterr().err


def test_without_a_template_an_instruction_ends_with_a_blank_line_as_in_sft(tokenizer):
    tokenizer.chat_template = None
    (pair,) = texts(PAIRS, {"instruction": "Q", "chosen": "1", "rejected": "2"}, Chat(tokenizer))
    assert pair == [(f"Q\n\n{reply}<|im_end|>", f"{reply}<|im_end|>") for reply in "12"]


def test_a_pair_whose_prompt_fills_max_length_is_dropped(tiny_chat):
    row = {"prompt": "Q" * 40, "chosen": "good", "rejected": "bad"}
    assert texts(PAIRS, row, tiny_chat, 32) == texts(RANKINGS, row, tiny_chat, 32) == []


@pytest.mark.parametrize(
    ("encoder", "row", "message"),
    [
        (PAIRS, {"prompt": "Q", "completion": "A"}, "Expected chosen and rejected"),
        (PAIRS, {"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        (PAIRS, {"question": "Q", "chosen": "good", "rejected": "bad"}, "no prompt.*fields question"),
        (PAIRS, {"prompt": "Q", "chosen": repr([GOOD]), "rejected": repr([BAD])}, "begins as turns do.*not valid JSON"),
        (VERDICTS, {"messages": [ASKED, GOOD]}, "but no label"),
        (VERDICTS, {"messages": [ASKED, GOOD], "label": 3}, "true or false"),
        (VERDICTS, {"messages": [ASKED], "label": 1}, "must end with an assistant turn"),
    ],
)
def test_a_row_that_does_not_suit_is_explained(tiny_chat, encoder, row, message):
    with pytest.raises(DataError, match=message):
        texts(encoder, row, tiny_chat)


def test_a_pair_that_parts_inside_a_token_is_scored_from_that_token(tiny_chat):
    # " b" is one token, and " 2" is two.
    (pair,) = texts(PAIRS, {"chosen": "1 b", "rejected": "1 2"}, tiny_chat)
    assert [trained for _, trained in pair] == [" b<|im_end|>", " 2<|im_end|>"]


def test_whole_conversations_under_llama_factorys_names(load, tokenizer):
    row = {"chosen_messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]}
    batches = load([row], encoder=PAIRS).train
    assert tokenizer.decode(batches[0]["input_ids"][batches[0]["trained"]]) == "good<|im_end|>bad<|im_end|>"
    assert not batches.notes


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [ASKED, GOOD], "rejected_response": "bad"}, {}),
        (
            {"messages": [ASKED, GOOD], "rejected_response": "bad"},
            {"chosen": "messages", "rejected": "rejected_response"},
        ),
        ({"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]}, {}),
        ({"messages": [ASKED, GOOD], "rejected_response": "bad", "rejected_messages": None}, {}),
        ({"messages": [ASKED, GOOD], "chosen": "good", "rejected": "bad"}, {}),
        ({"chosen": "good", "rejected": [ASKED, BAD]}, {}),
    ],
)
@pytest.mark.parametrize("encoder", [PAIRS, RANKINGS, VERDICTS])
def test_a_conversation_that_is_one_side_gives_its_question_to_the_other(load, tokenizer, row, columns, encoder):
    batch = load([row], columns=columns, encoder=encoder).train[0]
    found = [
        tokenizer.decode(ids[real > 0]) for ids, real in zip(batch["input_ids"], batch["segment_ids"], strict=True)
    ]
    assert list(filter(None, found)) == [f"{PROMPT}{reply}<|im_end|>\n" for reply in ("good", "bad")]


def test_a_bare_rejected_reply_follows_the_results_of_the_conversations_calls(load, tokenizer):
    call = {"role": "tool_call", "content": '{"name": "f", "arguments": {}}'}
    row = {"messages": [ASKED, call, {"role": "tool_response", "content": "42"}, GOOD], "rejected_response": "bad"}
    batch = load([row], encoder=PAIRS).train[0]
    good, bad = (tokenizer.decode(batch["input_ids"][at][batch["segment_ids"][at] > 0]) for at in range(2))
    assert "42" in bad and bad == good.replace("good", "bad")


def test_a_reward_model_is_not_trained_without_the_column_of_its_questions(load):
    row = {"question": "Q", "chosen": "good", "rejected": "bad"}
    with pytest.raises(DataError, match=r"Set data\.columns\.prompt=question"):
        load([row], encoder=RANKINGS)
    assert load([row], encoder=RANKINGS, columns={"prompt": "question"}).train.summary.examples == 1
