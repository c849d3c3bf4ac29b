"""Ask a model to score answers: the question, the number in its reply, and the client of a chat API."""

import asyncio
import json
import math
import random
import re
from functools import cached_property
from typing import Any

from elm.config.schema.rewards import PLACEHOLDER, JudgeConfig
from elm.rewards.scoring import MAX_FAILURES_IN_A_ROW, Failure, Row, SampledAnswer, all_failed, as_text

NUMBER = r"-?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_WHOLE = rf"(?>{NUMBER})(?![,e][-+]?[0-9])"  # 7,5 is not 7.
_LABEL = r"""\b(?:(?:score|rating|grade)(?: is| of)?|(?:overall|total)(?=[ *"]*:))[ *"'()]*[:=>]?[\s*"']*"""
_SCALE = re.compile(
    rf"(?:/|\bout of)\s*{NUMBER}|{NUMBER}(?:[-\u2013]| to ){NUMBER}|\bbetween {NUMBER} and {NUMBER}", re.IGNORECASE
)
# In the order in which they are tried: `Score: 7` or `[[7]]`, and a line that holds only a number.
_MARKED = (
    re.compile(rf"(?:{_LABEL}|\[\[)({_WHOLE})", re.IGNORECASE),
    re.compile(rf"^[ *]*({NUMBER})[ *.]*$", re.MULTILINE),
)
_UNMARKED = re.compile(rf"(?<![\w.-])(?>{NUMBER})(?!\w)")
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60


def question(config: JudgeConfig, row: Row, answer: SampledAnswer) -> str:
    """Fill in the judge's prompt. Braces in the row's text and in the answer are left alone."""
    names, template = config.placeholders, config.prompt
    if "completion" not in names:
        template += ("" if "prompt" in names else "\n\nPrompt:\n{prompt}") + "\n\nAnswer:\n{completion}"
    values = row | {"completion": answer.text}
    return PLACEHOLDER.sub(lambda found: found[1] or as_text(values[found[2].lower()]), template)


def read_score(reply: str, answer: str) -> float | None:
    """Return the last marked number, or else the reply's only number. A scale such as `/10` does not count."""
    text = _SCALE.sub("", reply.rpartition("</think>")[2].partition("<think>")[0].replace("\u2212", "-"))
    marked = next(filter(None, (pattern.findall(text) for pattern in _MARKED)), [])
    numbers = set(map(float, marked[-1:] or _UNMARKED.findall(text)))
    if len(numbers) != 1 or not math.isfinite(score := numbers.pop()):
        return None
    # In "The answer 16 is wrong", the judge only quotes the answer.
    return score if marked or score not in map(float, _UNMARKED.findall(answer)) else None


class ApiJudge:
    def __init__(self, config: JudgeConfig) -> None:
        self._config = config
        self._url = str(config.base_url).rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = config.api_key.get_secret_value().strip() if config.api_key else None

    async def __call__(self, rows: list[Row], answers: list[SampledAnswer]) -> list[float | Failure]:
        import httpx2

        config, slots = self._config, asyncio.Semaphore(self._config.concurrency)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        limits = httpx2.Limits(max_connections=None)

        streak: list[Failure] = []

        async def judge(row: Row, answer: SampledAnswer) -> float | Failure:
            async with slots:
                if len(streak) >= MAX_FAILURES_IN_A_ROW:  # Waiting for each of the rest to fail could take hours.
                    return streak[-1]
                score = await self._ask(client, question(config, row, answer), answer.text)
            if isinstance(score, Failure):
                streak.append(score)
            elif len(streak) < MAX_FAILURES_IN_A_ROW:
                streak.clear()
            return score

        # The client follows no redirect, so the key goes only to the URL that the user named.
        async with httpx2.AsyncClient(headers=headers, timeout=None, limits=limits, verify=self._tls) as client:
            scores = await asyncio.gather(*map(judge, rows, answers))
        if len(streak) >= MAX_FAILURES_IN_A_ROW:
            raise all_failed(len(streak), streak[-1].cause)
        return scores

    @cached_property
    def _tls(self) -> Any:
        import httpx2

        return httpx2.create_ssl_context()

    async def _ask(self, client: Any, text: str, answer: str) -> float | Failure:
        import httpx2

        config, messages = self._config, [{"role": "user", "content": text}]
        fields = {"temperature": 0} | config.extra_body | {"model": config.name, "messages": messages}
        body = json.dumps({name: value for name, value in fields.items() if value is not None})
        for attempt in range(config.retries + 1):
            # The jitter keeps requests that failed together from returning together.
            wait = _FIRST_WAIT_SECONDS * 2**attempt * random.SystemRandom().uniform(0.75, 1)
            try:
                async with asyncio.timeout(config.timeout_seconds):
                    response = await client.post(self._url, content=body)
            except TimeoutError:
                failure = self._failure(f"did not answer in {config.timeout_seconds:g} s")
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                failure = self._failure("could not be reached", str(error) or type(error).__name__)
            else:
                if response.is_success:
                    return self._read(response, answer)
                failure = self._failure(f"answered with the status {response.status_code}", response.text)
                if response.status_code < 500 and response.status_code not in (408, 429):
                    break
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    wait = float(asked)
            if attempt < config.retries:
                await asyncio.sleep(min(wait, _LONGEST_WAIT_SECONDS))
        return failure

    def _read(self, response: Any, answer: str) -> float | Failure:
        try:
            choice = response.json()["choices"][0]
            reply = choice["message"]["content"] or ""
            score = read_score(reply, answer)
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._failure("sent no chat completion", response.text)
        if (reason := choice.get("finish_reason")) in ("length", "content_filter"):
            return self._failure(f"cut its reply off, with the finish_reason {reason}", reply)
        return self._failure("replied with no clear score", reply) if score is None else score

    def _failure(self, cause: str, detail: str = "") -> Failure:
        """An API may quote the key that it refuses."""
        detail = detail.replace(self._key, "***") if self._key else detail
        return Failure(f"{self._url} {cause}{f': {detail[:200]!r}' if detail else ''}.")
