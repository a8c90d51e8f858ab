"""Every API that pools, by the path that it is posted to. Their errors have OpenAI's shape."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.pooling import embeddings, scores
from lockstep.cluster.apis.pooling.call import PoolingCall


def _gist(reply: JsonObject) -> Gist:
    """There is no text, and all that the reply says is beside it."""
    usage = reply.get("usage")
    tokens = usage["prompt_tokens"] if usage else reply["meta"]["billed_units"]["input_tokens"]
    return Gist((), (), tokens, 0, has_more=True)


class PoolingFormat(NamedTuple):
    """All that is particular to one API."""

    parse: Callable[[JsonObject], PoolingCall]
    gist: Callable[[JsonObject], Gist] = _gist


EMBEDDINGS = PoolingFormat(embeddings.parse_embeddings)

POOLING_FORMATS = {
    "/v1/embeddings": EMBEDDINGS,
    "/v1/embed": PoolingFormat(partial(embeddings.parse_cohere, 1)),
    "/v2/embed": PoolingFormat(partial(embeddings.parse_cohere, 2)),
    "/classify": PoolingFormat(embeddings.parse_classify),
    **dict.fromkeys(("/score", "/v1/score"), PoolingFormat(scores.parse_score)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), PoolingFormat(scores.parse_rerank)),
}
