import json

import numpy as np
import pytest
from tokenizers import Tokenizer, processors

import elm
from elm.errors import DataError
from elm.formats.hf.export import export_model
from elm.tasks.classification import choose_labels
from tests.families import random_model, write_config
from tests.training_runs import logged, run_config

pytestmark = pytest.mark.usefixtures("one_device")
ROWS = [{"text": "cats", "text_pair": "a cat sat", "label": 1}, {"text": "a dog", "text_pair": "no", "label": 0.25}]


@pytest.mark.slow
def test_a_cross_encoder_trains_its_own_logit_on_both_texts(tmp_path):
    draft = write_config(tmp_path / "draft", "bert", architectures=["BertForSequenceClassification"], id2label={0: "s"})
    backend = Tokenizer.from_file(str(draft / "tokenizer.json"))
    specials = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    single = "<|im_start|> $A <|im_end|>"
    backend.post_processor = processors.TemplateProcessing(single, f"{single} $B:1 <|im_end|>:1", specials)
    backend.save(str(draft / "tokenizer.json"))
    model = random_model(draft)
    export_model(model, elm.build_tokenizer(str(draft)), tmp_path / "base")

    losses = []
    for row in ROWS:
        pair = backend.encode(row["text"], row["text_pair"])
        logit = float(model(np.array([pair.ids]), token_type_ids=np.array([pair.type_ids])).logits[0, 0])
        losses.append(np.logaddexp(0, logit) - row["label"] * logit)
    config = run_config(tmp_path / "base", "unused.jsonl", tmp_path / "run", "trainer.max_training_steps=1")
    elm.build_trainer(config, ROWS).train()
    assert logged(tmp_path / "run") == pytest.approx([np.mean(losses)], rel=1e-5)
    assert json.loads((tmp_path / "run/model/config.json").read_text())["id2label"] == {"0": "s"}


def test_which_labels_a_model_gets():
    assert choose_labels({"0", "1"}, ("score",), one_logit=True) == ("score",)
    assert choose_labels({"a", "b"}, ("score",), one_logit=True) == ("a", "b")
    assert choose_labels({"neg", "pos"}, ("LABEL_0", "LABEL_1"), ["pos", "mixed", "neg"]) == ("pos", "mixed", "neg")
    assert choose_labels({"neg", "pos"}, ("neg", "pos"), ["pos", "neg"]) == ("neg", "pos")
    with pytest.raises(DataError, match="Scores lie from 0 to 1"):
        choose_labels({"0.5", "3"}, ("score",), one_logit=True)
