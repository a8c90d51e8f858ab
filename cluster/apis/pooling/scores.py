"""Scores of pairs: in their own order as vLLM gives them, or best first as Cohere and Jina do."""

from functools import partial
from typing import Annotated

import msgspec
import numpy as np

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.pooling.call import PooledBody, PoolingCall, envelope, read, with_list
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.pooling import PoolingReply, TextPair, paired
from lockstep.protos.text.requests import ModelInfo

Texts = str | list[str] | None


class _Score(PooledBody, kw_only=True):
    """vLLM has had several names for the two sides."""

    queries: Texts = None
    text_1: Texts = None
    data_1: Texts = None
    documents: Texts = None
    items: Texts = None
    text_2: Texts = None
    data_2: Texts = None
    encoding_format: Annotated[str, msgspec.Meta(pattern="^float$")] = "float"

    def side(self, *names: str) -> tuple[str, str | list[str]]:
        given = [(name, value) for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise invalid(names[0], f"or else one of {', '.join(names[1:])} is required")
        return given[0]


class _Rerank(PooledBody, kw_only=True):
    query: str
    documents: list[str | JsonObject]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True
    rank_fields: list[str] | None = None
    # Cohere's limit is on the document, and ours on the pair, whose longer text is cut first.
    max_tokens_per_doc: Annotated[int, msgspec.Meta(ge=1)] | None = None


def parse_score(document: JsonObject) -> PoolingCall:
    body, ignored = read(document, _Score)
    _, queries = body.side("queries", "text_1", "data_1")
    name, documents = body.side("documents", "text_2", "data_2", "items")
    request = body.request("score", paired(queries, documents, name))
    return PoolingCall(request, ignored, name, _write_scores)


def parse_rerank(document: JsonObject) -> PoolingCall:
    body, ignored = read(document, _Rerank)
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    pairs = [TextPair(body.query, _text(i, each, fields)) for i, each in enumerate(body.documents)]
    request = body.request("score", pairs, truncate_prompt_tokens=body.max_tokens_per_doc)
    return PoolingCall(request, ignored, "documents", partial(_write_ranking, body))


def _text(index: int, document: str | JsonObject, fields: list[str]) -> str:
    """Several fields of an object are read as lines, each after its name."""
    if isinstance(document, str):
        return document
    for field in fields:
        if not isinstance(document.get(field), str):
            raise invalid(f"documents[{index}]", f"must have text under {field[:100]!r}")
    if len(fields) == 1:
        return str(document[fields[0]])
    return "\n".join(f"{field}: {document[field]}" for field in fields)


def _scores(reply: PoolingReply) -> list[float]:
    scores: list[float] = np.frombuffer(b"".join(reply.values), "<f4").tolist()
    return scores


def _write_scores(reply: PoolingReply, request_id: str, info: ModelInfo) -> list[bytes]:
    data = [{"index": i, "object": "score", "score": s} for i, s in enumerate(_scores(reply))]
    return [msgspec.json.encode(envelope("score", reply, request_id, info) | {"data": data})]


def _write_ranking(
    body: _Rerank, reply: PoolingReply, request_id: str, info: ModelInfo
) -> list[bytes]:
    scores, entries = _scores(reply), []
    for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: body.top_n or None]:
        entry: JsonObject = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            document = body.documents[index]
            entry["document"] = {"text": document} if isinstance(document, str) else document
        entries.append(msgspec.json.encode(entry))
    head = envelope("rerank", reply, request_id, info)
    head["meta"] = {"billed_units": {"input_tokens": reply.prompt_tokens}}
    return with_list(head, "results", entries)
