"""Tagging, answering, retrieval and the other heads of encoders, against transformers and sentence-transformers."""

import numpy as np
import peft
import pytest
import scipy.stats
import seqeval.metrics
import sklearn.metrics
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoTokenizer, pipeline

import elm
from elm.builders.evaluation import evaluate
from elm.evaluate import metrics
from elm.tasks.token_classification import _entities, entity_metrics
from tests.checkpoints import write_llama
from tests.encoders import TAGS, write_bert, write_embedder, write_rows, write_wordpiece
from tests.peers.families import AUTO, reload, write_checkpoint
from tests.training_runs import logged, model_of, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")
RANDOM = np.random.default_rng(0)
ONE_STEP = ("trainer.max_training_steps=1", "trainer.total_batch_size=4", "trainer.max_length=48")
LORA = "trainer.lora={rank: 2, alpha: 4}"
TAGGED = [
    {"tokens": ["Ann", "Lee", "saw", "Rome", "."], "tags": ["B-PER", "I-PER", "O", "B-LOC", "O"]},
    {"tokens": ["In", "New", "York"], "tags": ["O", "B-LOC", "I-LOC"]},
]
PAIRS = [
    {"anchor": "a cat", "positive": "the cat sat", "negative": "stocks fell"},
    {"anchor": "rain", "positive": "it is wet today", "negative": "a red car"},
    {"anchor": "who won", "positive": "the home team did " * 5, "negative": "soup"},
]
TEXTS = ["Angela Merkel met the staff of Siemens in New York, and flew on.", "What a dull and lifeless film"]


def assert_first_step_matches(out, peer, loss):
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in peer.parameters() if each.grad is not None]).norm()
    assert [logged(out)[0], logged(out, "grad_norm")[0]] == pytest.approx([loss.item(), norm.item()], rel=1e-3)


def assert_results_load(base, out, task, **options):
    """The export in transformers, and the adapter in PEFT and in elm, all give the same."""
    ids = torch.tensor(RANDOM.integers(4, 160, (2, 20)))
    found = np.asarray(model_of(base, f"model.adapter={out / 'adapter'}")(ids.numpy())[0])
    adapted = peft.PeftModel.from_pretrained(AUTO[task].from_pretrained(base, **options), out / "adapter")
    for peer in (reload(out / "model", task), adapted):
        np.testing.assert_allclose(found, peer(input_ids=ids)[0].detach(), atol=1e-4)


@pytest.mark.parametrize(("name", "task"), [("mpnet", "token-classification"), ("modernbert", "question-answering")])
def test_the_heads_of_other_families_match(name, task, tmp_path):
    peer, ids = write_checkpoint(tmp_path, name, task), RANDOM.integers(4, 320, (2, 24))
    found, expected = model_of(tmp_path)(ids), peer(torch.tensor(ids))
    for field, value in found._asdict().items():
        np.testing.assert_allclose(value, expected[field].detach(), atol=1e-4)


def test_tagging_has_transformers_loss_and_gradient(tmp_path):
    base = write_bert(tmp_path / "base", "BertForTokenClassification", TAGS)
    out = train(base, write_rows(tmp_path / "rows.jsonl", TAGGED), tmp_path / "out", *ONE_STEP)
    words = [row["tokens"] for row in TAGGED]
    inputs = AutoTokenizer.from_pretrained(base)(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs.input_ids, -100)
    for at, row in enumerate(TAGGED):
        for word, tag in enumerate(row["tags"]):
            labels[at, inputs.word_to_tokens(at, word).start] = TAGS.index(tag)
    peer = AUTO["token-classification"].from_pretrained(base)
    assert_first_step_matches(out, peer, peer(**inputs, labels=labels).loss)


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_a_new_head_of_tags_with_lora_loads_in_peft(tmp_path):
    write_checkpoint(base := tmp_path / "base", "modernbert", "sequence-classification")
    write_wordpiece(base)
    rows = write_rows(tmp_path / "rows.jsonl", TAGGED)
    targets = "trainer.lora.target_modules=[Wqkv]"
    out = train(base, rows, tmp_path / "out", *ONE_STEP, LORA, "model.task=token-classification", targets)
    assert_results_load(base, out, "token-classification", num_labels=5, ignore_mismatched_sizes=True)


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_answering_has_transformers_loss_over_windows_and_loads_in_peft(tmp_path):
    base, context = write_bert(tmp_path / "base", "BertForQuestionAnswering"), "a b c d e f g h i j k l " * 6 + "x y z"
    rows = [{"question": "who", "context": context, "answers": {"text": ["x y"], "answer_start": [context.index("x")]}}]
    rows += [{"question": "why", "context": "a b", "answers": {"text": [], "answer_start": []}}]
    out = train(base, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", *ONE_STEP, LORA)
    tokenizer, peer, losses = AutoTokenizer.from_pretrained(base), AUTO["question-answering"].from_pretrained(base), []
    # Beside the question there is room for 42 tokens, of which windows share half.
    for question, words in [("who", context.split()[at : at + 42]) for at in (0, 21, 42)] + [("why", ["a", "b"])]:
        start, end = (5 + words.index(word) if "x" in words else 0 for word in "xy")
        inputs = tokenizer(question, " ".join(words), return_tensors="pt")
        losses.append(peer(**inputs, start_positions=torch.tensor([start]), end_positions=torch.tensor([end])).loss)
    assert logged(out)[0] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    assert_results_load(base, out, "question-answering")


@pytest.mark.parametrize(
    ("names", "labels", "targets", "problem"),
    [
        ("abc", [["a", "c"], [], ["b"]], [[1.0, 0, 1], [0, 0, 0], [0, 1, 0]], "multi_label_classification"),
        ("s", [3.5, -1, 0.25], [3.5, -1, 0.25], "regression"),
    ],
)
def test_the_labels_choose_transformers_problem_type(names, labels, targets, problem, tmp_path):
    base, texts = write_bert(tmp_path / "base", "BertForSequenceClassification", names), ["one", "two more", "three"]
    rows = [{"text": text, "text_pair": "so", "label": label} for text, label in zip(texts, labels, strict=True)]
    out = train(base, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", *ONE_STEP)
    peer = AUTO["sequence-classification"].from_pretrained(base, problem_type=problem)
    inputs = AutoTokenizer.from_pretrained(base)(texts, ["so"] * 3, padding=True, return_tensors="pt")
    assert_first_step_matches(out, peer, peer(**inputs, labels=torch.tensor(targets)).loss)
    assert reload(out / "model", "sequence-classification").config.problem_type == problem


def test_contrastive_training_is_multiple_negatives_ranking_loss_and_its_export_loads(tmp_path):
    write_embedder(base := tmp_path / "base", {"query": "q: ", "document": "d: "})
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS)
    out = train(base, rows, tmp_path / "out", *ONE_STEP, "trainer.trainer_type=contrastive")
    peer, prompts = SentenceTransformer(str(base)), {"anchor": "q: ", "positive": "d: ", "negative": "d: "}
    features = [peer.preprocess([prompt + row[field] for row in PAIRS]) for field, prompt in prompts.items()]
    assert_first_step_matches(out, peer, MultipleNegativesRankingLoss(peer)(features, None))

    exported, engine = (
        SentenceTransformer(str(out / "model")),
        elm.build_engine(elm.load_config(str(out / "model"), "loader.dtype=fp32")),
    )
    assert not torch.equal(exported[2].linear.weight, peer[2].linear.weight)
    np.testing.assert_allclose(engine.embed(TEXTS, "query"), exported.encode(TEXTS, prompt_name="query"), atol=1e-5)
    scores = (
        exported.encode_query([row["anchor"] for row in PAIRS])
        @ exported.encode_document([row[field] for field in ("positive", "negative") for row in PAIRS]).T
    )
    found = evaluate(run_config(out / "model", rows, out, f"data.eval={rows}"))["embedding"]
    assert found["ndcg@10"] == pytest.approx(sklearn.metrics.ndcg_score(np.eye(3, 6), scores, k=10))


def test_a_decoder_trained_as_an_embedder_keeps_its_pooling_in_sentence_transformers(tmp_path):
    rows, base = write_rows(tmp_path / "rows.jsonl", PAIRS), write_llama(tmp_path / "base")
    out = train(base, rows, tmp_path / "out", *ONE_STEP, LORA, "trainer.trainer_type=contrastive")
    config = elm.load_config(str(base), "loader.dtype=fp32", "model.task=embedding", f"model.adapter={out / 'adapter'}")
    expected = SentenceTransformer(str(out / "model")).encode(TEXTS)
    np.testing.assert_allclose(elm.build_engine(config).embed(TEXTS), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_metrics_are_those_of_seqeval_and_scikit_learn():
    names = ("O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "XY"))
    numbers = RANDOM.integers(len(names), size=(40, 12))
    numbers = numbers, np.where(RANDOM.random(numbers.shape) < 0.8, numbers, 2)
    tagged = RANDOM.random((40, 12)) < 0.7
    tags = [[[names[at] for at in row[kept]] for row, kept in zip(each, tagged, strict=True)] for each in numbers]
    expected = {
        name: getattr(seqeval.metrics, f"{name}_score")(*tags) for name in ("f1", "precision", "recall", "accuracy")
    }
    assert entity_metrics(*tags) == pytest.approx(expected)
    actual, found = (np.asarray(_entities(each, tagged, names)) for each in numbers)
    assert ((actual == found) & (actual >= 0)).sum() / (actual >= 0).sum() == pytest.approx(expected["recall"])
    assert ((actual == found) & (actual >= 0)).sum() / (found >= 0).sum() == pytest.approx(expected["precision"])

    classes, sets, values = RANDOM.integers(4, size=(2, 50)), RANDOM.random((2, 50, 3)) < 0.4, RANDOM.random(50)
    f1 = sklearn.metrics.f1_score
    assert metrics.class_metrics(*classes)["f1"] == pytest.approx(f1(*classes, average="macro"))
    assert list(metrics.multi_label_metrics(*sets).values()) == pytest.approx(
        [f1(*sets, average="macro"), f1(*sets, average="micro"), sklearn.metrics.accuracy_score(*sets)]
    )
    peers = sklearn.metrics.mean_squared_error, sklearn.metrics.mean_absolute_error
    expected = [peer(classes[0], values) for peer in peers]
    expected += [peer(classes[0], values).statistic for peer in (scipy.stats.pearsonr, scipy.stats.spearmanr)]
    assert list(metrics.regression_metrics(classes[0], values).values()) == pytest.approx(expected)
    ndcg = sklearn.metrics.ndcg_score([classes[0]], [values], k=10)
    assert metrics.ranking_metrics(classes[0], values)["ndcg@10"] == pytest.approx(ndcg)


def engine_of(name):
    return elm.build_engine(elm.load_config(name, "loader.dtype=fp32"))


def test_a_published_tagger_gives_the_pipelines_entities():
    name = "dslim/bert-base-NER"
    expected = pipeline("token-classification", name, aggregation_strategy="first")(TEXTS[0])
    (found,) = engine_of(name).tag(TEXTS[0])
    assert [each.word for each in found] == ["Angela Merkel", "Siemens", "New York"]
    assert [each._asdict() for each in found] == [pytest.approx(each, abs=1e-4) for each in expected]


def test_a_published_answerer_matches_and_reads_past_its_positions():
    name, question, context = "distilbert/distilbert-base-cased-distilled-squad", "Who met the staff?", TEXTS[0]
    engine, inputs = engine_of(name), AutoTokenizer.from_pretrained(name)(question, context, return_tensors="pt")
    expected, found = AUTO["question-answering"].from_pretrained(name)(**inputs), engine.model(inputs.input_ids.numpy())
    np.testing.assert_allclose(found, [expected.start_logits.detach(), expected.end_logits.detach()], atol=1e-3)
    long = "The weather was mild that year. " * 80 + context
    (answer,) = engine.answer({"question": question, "context": long})
    assert answer[:3] == ("Angela Merkel", long.index("Angela"), long.index(" met"))


@pytest.mark.parametrize("name", ["sentence-transformers/all-mpnet-base-v2", "FacebookAI/xlm-roberta-base"])
@pytest.mark.exhaustive_except("sentence-transformers/all-mpnet-base-v2")
def test_a_published_embedder_matches(name):
    texts = [*TEXTS, "Ein kurzer Satz über 東京. " * 12]
    np.testing.assert_allclose(engine_of(name).embed(texts), SentenceTransformer(name).encode(texts), atol=1e-4)


def test_a_published_cross_encoder_matches():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where did Merkel go?"
    expected = CrossEncoder(name).predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(engine_of(name).rerank(query, TEXTS), expected, atol=1e-4)
