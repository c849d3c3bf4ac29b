"""Score the demo's model beside its base: on notes that it has not seen, and on facts that the base knew.

The held-out notes share no template, name or place with those that it trained on.
"""

import json
import re
from pathlib import Path

import elm
from elm.infer.engine import Engine

HELD_OUT = Path(__file__).parent / "data/events_held_out.jsonl"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model-written quiz. A reply is right if it has the answer.
FACTS = {
    "What is the capital of Japan?": "Tokyo",
    "What is the capital of Italy?": "Rome",
    "What is the capital of Egypt?": "Cairo",
    "What is the capital of Germany?": "Berlin",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Leonardo",
    "Who developed the theory of relativity?": "Einstein",
    "Who was the first president of the United States?": "Washington",
    "Which planet is called the Red Planet?": "Mars",
    "What is the largest planet?": "Jupiter",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain?": "Everest",
    "What language is spoken in Brazil?": "Portuguese",
    "In which city is the Eiffel Tower?": "Paris",
    "What is the chemical formula of water?": "H2O",
    "Which organ pumps blood?": "heart",
}


def replies(engine: Engine, chats: list[list[dict]], max_tokens: int) -> list[str]:
    results = engine.chat(chats, elm.SamplingParams(temperature=0, max_tokens=max_tokens))
    return [result.outputs[0].text for result in results]


def fields(reply: str) -> dict[str, str]:
    """Lenient, so that prose around the JSON, or a missing brace, costs nothing."""
    return dict(re.findall(r'"(\w+)":\s*"([^"]*)"', reply))


def score(model: str, rows: list[dict]) -> tuple[str, dict[str, str]]:
    """Return the reply to the first row, and the scores."""
    engine = elm.build_engine({"model": {"name_or_path": model}, "inference": {"max_model_len": 256}})
    notes = [[{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}] for row in rows]
    events = replies(engine, notes, max_tokens=48)
    answers = replies(engine, [[{"role": "user", "content": question}] for question in FACTS], max_tokens=24)

    right = [
        [fields(event).get(key) == value for key, value in json.loads(row["completion"]).items()]
        for event, row in zip(events, rows, strict=True)
    ]
    known = sum(fact in answer for fact, answer in zip(FACTS.values(), answers, strict=True))
    return events[0], {
        "Held-out notes wholly right": f"{sum(map(all, right))}/{len(right)}",
        "Their fields right": f"{sum(map(sum, right))}/{sum(map(len, right))}",
        "General facts right": f"{known}/{len(FACTS)}",
    }


def main(tuned: str = "runs/demo/model") -> None:
    rows = [json.loads(line) for line in HELD_OUT.read_text().splitlines()]
    base_reply, before = score(BASE, rows)
    tuned_reply, after = score(tuned, rows)
    print(f"\nSystem: {rows[0]['system']}\nNote:   {rows[0]['prompt']}")
    print(f"Before: {' '.join(base_reply.split())}\nAfter:  {tuned_reply}\n")
    print(f"{'':28}{'before':>9}{'after':>9}")
    for name in before:
        print(f"{name:28}{before[name]:>9}{after[name]:>9}")


if __name__ == "__main__":
    main()
