"""The routes that pool: the fields of their bodies, and the keys of their replies."""

import json

from lockstep.cluster.apis.pooling import embeddings, scores
from lockstep.cluster.apis.pooling.formats import POOLING_FORMATS
from lockstep.protos.text.pooling import PoolingInfo, PoolingReply
from tests.support.surface.traits import json_keys, struct_fields

_TEXT = {"input": "Hi"}
_COHERE = [{"texts": ["Hi"]}, {"texts": ["Hi"], "embedding_types": ["float", "base64"]}]
# By a path's last word: the struct of its body, and bodies that bring out every key of its reply.
_BODIES = {
    "embeddings": (embeddings._Embeddings, [_TEXT, _TEXT | {"encoding_format": "base64"}]),
    "embed": (embeddings._CohereEmbed, _COHERE),
    "classify": (embeddings._Inputs, [_TEXT]),
    "score": (scores._Score, [{"queries": "Hi", "documents": "Ho"}]),
    "rerank": (scores._Rerank, [{"query": "Hi", "documents": ["Ho"]}]),
}
_REPLY = PoolingReply([bytes(4)], [[5]], 1)


class _Model:
    names = ("m",)
    pooling = PoolingInfo(("classify",), 1, ("label",))


def listing():
    found = {}
    for path, form in POOLING_FORMATS.items():
        kind, bodies = _BODIES[path.rpartition("/")[2]]
        replies = (b"".join(form.parse(body).write(_REPLY, "id", _Model)) for body in bodies)
        found |= {f"POST {path} body": [], **struct_fields(f"POST {path} body", kind)}
        found |= json_keys(f"POST {path} reply", *map(json.loads, replies))
    return found
