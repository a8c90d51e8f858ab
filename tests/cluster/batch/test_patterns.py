"""Rows that take the quick way get the requests and the results of the full one."""

import dataclasses
import json

import pytest

from lockstep.cluster.batch import calls
from lockstep.cluster.batch.answers import Answerer, Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.readers.rows import Row
from lockstep.cluster.batch.schema import ReplySchema
from lockstep.cluster.batch.writers.records import Results
from lockstep.protos.config import RequestConfig
from tests.support.backends import scripted_layer

TURN = {"role": "user", "content": "Hi"}
VALUES = [
    {"prompt": "One"},
    {"prompt": "Two", "custom_id": "b"},
    {"prompt": "word " * 3000},
    {"prompt": [1, 2]},
    {"prompt": ["a", "b"]},
    {"messages": [TURN]},
    {"messages": [TURN, {"role": "assistant", "content": "Ho"}, TURN]},
    {"messages": [{"role": "nobody", "content": "Hi"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]},
    {"messages": [TURN, "no message"]},
    {"messages": []},
]
ROWS = [Row(n, n, 1, v, max_tokens=limit) for limit in (None, 2) for n, v in enumerate(VALUES)]
QUICK = {
    "plain": Recipe(),
    "chat": Recipe(system_prompt="Be brief"),
    "schema": Recipe(schema=ReplySchema('{"properties": {"a": {"type": "string"}}}')),
    "sampling": Recipe(
        defaults={"n": 2, "stop": "x", "logit_bias": {"3": 1}, "max_completion_tokens": 16}
    ),
    "no limit": Recipe(defaults={"max_tokens": None, "temperature": 0}),
}
FULL = {
    "echo": Recipe(defaults={"echo": True}),
    "ids": Recipe(defaults={"return_token_ids": True}),
}


async def answered(recipe):
    """The requests that the rows became, and their results."""
    served = scripted_layer('<think>Hm</think>{"a": "b"}', RequestConfig(reasoning_parser="qwen3"))
    start, seen = served.layer.start, []

    async def noting(request):
        seen.append(dataclasses.replace(request, request_id="", call_id=None))
        return await start(request)

    served.layer.start = noting
    answerer = Answerer(served.layer, await served.layer.model_info(), recipe, 1, Pace(priority=7))
    for row in ROWS:
        outcome = await answerer.answer(row)
        *values, details, error = Results(recipe, ()).values(outcome, None)
        details = details and {**json.loads(details), "id": None, "created": None}
        seen.append((values, details, error, outcome.fingerprint, outcome.is_cut_short))
    served.layer.close()
    return seen


@pytest.mark.parametrize("name", QUICK | FULL)
async def test_a_pattern_changes_no_request_and_no_result(name, monkeypatch):
    recipe, parse, parsed = (QUICK | FULL)[name], calls.parse_body, []
    monkeypatch.setattr(calls, "parse_body", lambda *given: parsed.append(1) or parse(*given))
    quick = await answered(recipe)
    assert (len(parsed) < len(ROWS)) == (name in QUICK)
    monkeypatch.setattr(calls, "may_use_patterns", lambda _: False)
    assert quick == await answered(recipe)
