"""Vectors, in OpenAI's shape and in Cohere's, and a classifier's probabilities in vLLM's."""

import base64
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.pooling.call import PooledBody, PoolingCall, envelope, read, with_list
from lockstep.protos.reading.checks import invalid
from lockstep.protos.text.pooling import PoolingInput, PoolingReply
from lockstep.protos.text.requests import ModelInfo

Encoding = Literal["float", "base64"]

# The prompts that the values of `input_type` ask for. A model that has none gets none.
_INPUT_TYPES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "passage": "document",
    "search_document": "document",
    "classification": "classification",
    "clustering": "clustering",
}


class _Inputs(PooledBody, kw_only=True):
    input: str | list[Any]

    def inputs(self) -> list[PoolingInput]:
        """One text, one list of ids, or a list of either."""
        if isinstance(self.input, str) or (self.input and isinstance(self.input[0], int)):
            return [self.input]
        return self.input


class _Embeddings(_Inputs, kw_only=True):
    encoding_format: Encoding = "float"
    dimensions: int | None = None
    normalize: bool | None = None  # vLLM's older name for `use_activation`
    input_type: str | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


class _CohereEmbed(PooledBody, kw_only=True):
    texts: list[str]
    input_type: str | None = None
    embedding_types: list[Encoding] | None = None
    output_dimension: int | None = None
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: int | None = None


def parse_embeddings(document: JsonObject) -> PoolingCall:
    body, ignored = read(document, _Embeddings)
    inputs = body.inputs()
    request = body.request(
        "embed",
        inputs,
        # LangChain's requests have this shape: a list of inputs, and the encoding that OpenAI's
        # SDK picks when its caller names none. It shows no header, so a notice would be lost.
        refuse_unframed_ids=inputs is body.input and body.encoding_format == "base64",
        dimensions=body.dimensions,
        use_activation=body.normalize,
        prompt_name=_prompt_name(body.input_type),
    )
    return PoolingCall(request, ignored, "input", partial(_write_embeddings, body.encoding_format))


def parse_cohere(version: int, document: JsonObject) -> PoolingCall:
    """The first version lists plain floats unless it is asked for types."""
    body, ignored = read(document, _CohereEmbed)
    cuts = body.truncate != "NONE"
    request = body.request(
        "embed",
        body.texts,
        dimensions=body.output_dimension,
        prompt_name=_prompt_name(body.input_type),
        truncate_prompt_tokens=body.max_tokens
        or body.truncate_prompt_tokens
        or (-1 if cuts else None),
        truncation_side="left" if body.truncate == "START" else None,
    )
    types = body.embedding_types or (["float"] if version > 1 else [])
    return PoolingCall(request, ignored, "texts", partial(_write_cohere, body.texts, types))


def parse_classify(document: JsonObject) -> PoolingCall:
    body, ignored = read(document, _Inputs)
    return PoolingCall(body.request("classify", body.inputs()), ignored, "input", _write_classes)


def _prompt_name(input_type: str | None) -> str | None:
    if input_type is not None and input_type not in _INPUT_TYPES:
        raise invalid("input_type", f"must be one of {', '.join(_INPUT_TYPES)}")
    return _INPUT_TYPES.get(input_type or "")


def _vector(encoding: Encoding, value: bytes) -> str | list[float]:
    if encoding == "base64":
        return base64.b64encode(value).decode()
    floats: list[float] = np.frombuffer(value, "<f4").tolist()
    return floats


def _write_embeddings(
    encoding: Encoding, reply: PoolingReply, request_id: str, info: ModelInfo
) -> list[bytes]:
    entries = [
        msgspec.json.encode({"index": i, "object": "embedding", "embedding": _vector(encoding, v)})
        for i, v in enumerate(reply.values)
    ]
    return with_list(envelope("embd", reply, request_id, info), "data", entries)


def _write_cohere(
    texts: list[str], types: list[Encoding], reply: PoolingReply, request_id: str, _: ModelInfo
) -> list[bytes]:
    def vectors(encoding: Encoding) -> list[msgspec.Raw]:
        return [msgspec.Raw(msgspec.json.encode(_vector(encoding, v))) for v in reply.values]

    document = {
        "id": f"embd-{request_id}",
        "response_type": "embeddings_by_type" if types else "embeddings_floats",
        "embeddings": {kind: vectors(kind) for kind in dict.fromkeys(types)} or vectors("float"),
        "texts": texts,
        "meta": {"billed_units": {"input_tokens": reply.prompt_tokens}},
        "system_fingerprint": reply.system_fingerprint,
    }
    return [msgspec.json.encode(document)]


def _write_classes(reply: PoolingReply, request_id: str, info: ModelInfo) -> list[bytes]:
    assert info.pooling
    entries = []
    for index, value in enumerate(reply.values):
        probs = np.frombuffer(value, "<f4")
        label = info.pooling.labels[probs.argmax()]
        entry = {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}
        entries.append(msgspec.json.encode(entry))
    return with_list(envelope("classify", reply, request_id, info), "data", entries)
