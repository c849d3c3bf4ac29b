import json

import pytest

from elm.config import DataConfig, SourceConfig, TrainerConfig
from elm.data import SFT, Chat, load_datasets
from elm.data.preferences import PAIRS
from elm.errors import ConfigError

ALPACA = [
    {"instruction": "add {input}", "input": "1", "output": "2"},
    {"instruction": "hi", "input": "", "output": "yo"},
]
CHAT = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
PAIR = {"prompt": "q", "completion": "a"}
RENDERED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(rows, encoder=SFT, train_on_inputs=False, **source):
        (tmp_path / "a.json").write_text(json.dumps(rows))
        data = DataConfig(train=SourceConfig(path=str(tmp_path / "a.json"), **source), train_on_inputs=train_on_inputs)
        trainer = TrainerConfig(packing=False, shuffle_train_dataset=False)
        return load_datasets(data, trainer, Chat(tokenizer), encoder).train

    return read


def test_a_format_with_no_template_is_the_whole_prompt(read, texts):
    batches = read(
        ALPACA, prompt_format="{instruction}|{input}>", no_input_format="{instruction}>", use_chat_template=False
    )
    assert texts(batches) == ["add {input}|1>2<|im_end|>", "hi>yo<|im_end|>"]
    assert texts(batches, trained=True) == ["2<|im_end|>", "yo<|im_end|>"]
    assert batches.source_stats[0].notes == {}


def test_a_format_with_the_template_is_the_users_turn(read, texts):
    assert "user\nadd {input}\n1<|im_end|>" in texts(read(ALPACA, prompt_format="{instruction}\n{input}"))[0]


@pytest.mark.parametrize("template", [True, False])
def test_an_input_that_the_format_leaves_out_is_named(read, template):
    notes = read(ALPACA, prompt_format="{instruction}", use_chat_template=template).source_stats[0].notes
    assert [note[:31] for note in notes] == ["The column 'input' is not used."]


def test_only_plain_text_goes_without_the_template(read, texts):
    assert texts(read([PAIR, CHAT])) == [RENDERED, RENDERED]
    assert texts(read([PAIR, CHAT], use_chat_template=False)) == ["qa<|im_end|>", RENDERED]
    judged = [{"prompt": "q ", "chosen": "a", "rejected": "b"}]
    assert texts(read(judged, PAIRS, use_chat_template=False)) == ["q a<|im_end|>", "q b<|im_end|>"]


def test_inputs_are_trained_where_asked(read, texts):
    def trained(which):
        return [text.endswith(RENDERED[12:]) for text in texts(read([PAIR, CHAT], train_on_inputs=which), trained=True)]

    assert (trained(False), trained("conversations"), trained(True)) == ([False, False], [False, True], [True, True])
    with pytest.raises(ConfigError, match="train_on_inputs applies only to sft"):
        read([PAIR], PAIRS, train_on_inputs=True)
