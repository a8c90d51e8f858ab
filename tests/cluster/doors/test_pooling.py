"""Both doors over models that pool: each API's shape, true usage, and every way to end."""

import asyncio
import sys
from array import array
from functools import partial

import openai
import pytest
import tiktoken

from lockstep import AsyncClient, Client, PoolingRequest, TextPair
from lockstep.cluster.apis.pooling.formats import POOLING_FORMATS
from lockstep.cluster.requests.bounds import limits
from lockstep.cluster.requests.layer import RequestLayer
from lockstep.protos import errors
from lockstep.protos.config import RequestConfig
from lockstep.protos.inference_codec import MAX_MESSAGE_BYTES
from lockstep.protos.inference_codec.pooling import decode_pooled, encode_pooled
from lockstep.protos.text.notices import RequestWarning
from lockstep.protos.text.pooling import PoolingReply
from lockstep.protos.tokens.sequences import SequenceUpdate
from tests.support.backends import RecordingObserver
from tests.support.doors import site_of
from tests.support.engine.groups import bundle_of
from tests.support.models.checkpoints import tiny_checkpoint
from tests.support.models.poolers import WIDTH, random_pooler

TEXTS = ["The future of AI", "Hello there, world!", "one short sentence"]
LONG = "x" * 500


@pytest.fixture(scope="module")
def embedder():
    with site_of(random_pooler("bert")[0]) as site:
        yield site


@pytest.fixture(scope="module")
def reranker():
    with site_of(random_pooler("bert", "ForSequenceClassification", num_labels=1)[0]) as site:
        yield site


def test_every_way_in_gives_the_same_vectors_and_is_billed_its_tokens(embedder):
    billed = embedder.observer.prompt_tokens
    with Client(embedder.address) as client:
        outputs = client.embed(TEXTS)
        assert client.model_info().pooling.width == WIDTH
    vectors, ids = [o.outputs.embedding for o in outputs], [o.prompt_token_ids for o in outputs]
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        replies = [
            client.embeddings.create(model="m", input=TEXTS),  # it asks for base64
            client.embeddings.create(model="m", input=ids, encoding_format="float"),
        ]
    tokens = sum(map(len, ids))
    for reply in replies:
        assert [each.embedding for each in reply.data] == vectors
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)
    old, new = (embedder.ask(f"/v{n}/embed", {"texts": TEXTS}).body for n in (1, 2))
    assert old["embeddings"] == new["embeddings"]["float"] == vectors
    assert embedder.observer.prompt_tokens - billed == 5 * tokens


def test_ranking_scoring_and_classifying_agree(reranker):
    reply = reranker.ask("/score", {"text_1": "Who?", "text_2": TEXTS}).body
    scores = [each["score"] for each in reply["data"]]
    documents = [TEXTS[0], {"text": TEXTS[1], "id": 7}, TEXTS[2]]
    ranked = reranker.ask("/v2/rerank", {"query": "Who?", "documents": documents, "top_n": 2}).body
    best = sorted(range(3), key=scores.__getitem__, reverse=True)[:2]
    assert [
        (r["index"], r["relevance_score"], r["document"]["text"]) for r in ranked["results"]
    ] == [(index, scores[index], TEXTS[index]) for index in best]
    assert ranked["usage"] == reply["usage"]
    with Client(reranker.address) as client:
        assert [each.outputs.score for each in client.score("Who?", TEXTS)] == scores
        assert client.classify(TextPair("Who?", TEXTS[0]))[0].outputs.probs == scores[:1]
        [alone] = client.classify(TEXTS[0])
    [entry] = reranker.ask("/classify", {"input": TEXTS[0]}).body["data"]
    assert entry == {"index": 0, "label": "LABEL_0", "probs": alone.outputs.probs, "num_classes": 1}


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, "input[1]"),
        ("/v1/embeddings", {"input": ["a", None]}, 400, "input[1]"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": ["a"] * 10_001}, 400, "input"),
        ("/v1/embeddings", {"input": "a", "dimension": 3}, 400, "dimension"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, None),
        ("/v2/embed", {"texts": [LONG], "truncate": "NONE"}, 400, "texts[0]"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG]}, 400, "documents[1]"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "documents[0]"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, 400, "documents"),
        ("/classify", {"input": "a"}, 400, "model"),
        ("/v1/completions", {"prompt": "a"}, 400, "model"),
    ],
)
def test_a_bad_body_is_refused_by_its_field_and_costs_nothing(embedder, path, body, status, field):
    billed, reply = embedder.observer.prompt_tokens, embedder.ask(path, body)
    assert (reply.status, reply.body["error"]["param"]) == (status, field)
    assert embedder.observer.prompt_tokens == billed


def test_an_unknown_field_is_named_in_a_notice(embedder):
    reply = embedder.ask("/v1/embeddings", {"input": LONG, "truncate_prompt_tokens": -1, "mood": 1})
    assert reply.status == 200 and reply.headers["X-Lockstep-Notice"].startswith("mood is not")


@pytest.mark.parametrize("ids", [[5, 6, 7], [0, 6, 7], [5, 6, 2]])
def test_another_tokenizers_ids_never_get_a_vector_in_silence(embedder, ids):
    inputs, advice = [[0, 5, 2], ids], "check_embedding_ctx_length=False"
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        create = partial(client.embeddings.with_raw_response.create, model="m")
        with pytest.raises(openai.BadRequestError, match=rf"input\[1\] has token ids.*{advice}"):
            create(input=inputs)  # as LangChain calls it
        for reply in (create(input=ids), create(input=inputs, encoding_format="float")):
            assert advice in reply.headers["X-Lockstep-Notice"]
        meant = create(input=inputs, extra_body={"add_special_tokens": False})
        for reply in (meant, create(input=inputs[:1])):
            assert "X-Lockstep-Notice" not in reply.headers
    with Client(embedder.address) as client:
        with pytest.warns(RequestWarning, match=advice):
            assert client.embed(ids)[0].outputs.embedding == meant.parse().data[1].embedding
        with pytest.raises(errors.InvalidRequestError, match=advice):
            client.embed(ids, refuse_unframed_ids=True)


@pytest.fixture
def encoding(monkeypatch):
    """A small one, which tiktoken finds as it finds OpenAI's, and one that it cannot download."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b"x" * 128]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    small = {"name": "small", "pat_str": r" ?\S+|\s", "special_tokens": {"<end>": 300}}

    def download():
        raise ConnectionError("no route")

    known = {"small": lambda: small | {"mergeable_ranks": ranks}, "far": download}
    monkeypatch.setattr(tiktoken.registry, "ENCODING_CONSTRUCTORS", known)
    return tiktoken.get_encoding("small")


def test_tiktokens_ids_get_their_texts_vectors_or_a_refusal(encoding, monkeypatch):
    texts = [*TEXTS, "Größe, 你好"]
    ids = list(map(encoding.encode_ordinary, texts))
    with site_of(random_pooler("bert")[0], tiktoken_encoding="small") as site:
        bodies = ({"input": given, "encoding_format": "base64"} for given in (texts, ids))
        by_text, by_ids = (site.ask("/v1/embeddings", body).body for body in bodies)
        assert (by_ids["data"], by_ids["usage"]) == (by_text["data"], by_text["usage"])
        with Client(site.address) as client:
            assert client.embed(ids)[3].outputs == client.embed(texts)[3].outputs
        # These are unmerged, unknown, special, cut within a character, too long, and not ids.
        for bad in ([*b"the"], [299], [300], ids[3][:-1], [258] * 1025, [-1], [1.5], [], None):
            reply = site.ask("/v1/embeddings", {"input": [ids[0], bad]})
            assert (reply.status, reply.body["error"]["param"]) == (400, "input[1]")
        monkeypatch.setattr(limits, "MAX_POOLED_CHARS", 200)
        reply = site.ask("/v1/embeddings", {"input": [[258], [258]]})
        assert "limit of 200 characters" in reply.body["error"]["message"]


def test_an_encoding_that_cannot_be_used_stops_the_start(encoding, monkeypatch):
    def refused(model, name, words):
        with pytest.raises(errors.ConfigError, match=f"tiktoken_encoding.*{words}"):
            RequestLayer(bundle_of(model), RequestConfig(tiktoken_encoding=name), None, None)

    embedder = random_pooler("bert")[0]
    refused(embedder, "smal", "one of small, far")
    refused(embedder, "far", "no route.*TIKTOKEN_CACHE_DIR")
    refused(tiny_checkpoint(), "small", "generates")
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    refused(embedder, "small", "pip install tiktoken")


def test_a_model_that_generates_says_how_to_embed_with_it():
    with site_of(tiny_checkpoint()) as site:
        assert (
            "--runner pooling"
            in site.ask("/v1/embeddings", {"input": "a"}).body["error"]["message"]
        )


BODIES = {
    "/v1/embeddings": {"input": TEXTS},
    "/v2/embed": {"texts": TEXTS},
    "/v1/rerank": {"query": "a", "documents": TEXTS},
    "/score": {"queries": "a", "documents": TEXTS},
}


def test_every_format_has_a_gist(embedder):
    for path, body in BODIES.items():
        assert POOLING_FORMATS[path].gist(embedder.ask(path, body).body).prompt_tokens > 0


def test_a_reply_past_grpcs_limit_comes_in_pieces():
    values = [array("f", [number] * 1000).tobytes() for number in range(1500)]
    reply = PoolingReply(values, [(number,) for number in range(1500)], 1500, 3, "fp")
    pieces = list(encode_pooled(reply))
    assert max(map(len, pieces)) < MAX_MESSAGE_BYTES and decode_pooled(pieces) == reply


class HeldBackend:
    """It takes so many inputs, and answers only when it is told to."""

    max_sequence_tokens = 202

    def __init__(self, room):
        self.room, self.sinks = room, {}

    def submit(self, submissions, sink, *, admitted=False):
        if len(self.sinks) >= self.room:
            raise errors.QueueFullError("full")
        self.sinks[submissions[0].sequence_id] = sink

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            self.sinks.pop(sequence_id, None)

    def finish_first(self, **fields):
        sequence_id = min(self.sinks)
        self.sinks.pop(sequence_id)(SequenceUpdate(sequence_id, 0, (), "stop", **fields))


@pytest.mark.parametrize(
    ("ending", "raised", "reason"),
    [
        ("cancel", asyncio.CancelledError, "abort"),
        ("abort", errors.UnavailableError, "abort"),
        ("close", errors.UnavailableError, "error"),
        ("deadline", errors.DeadlineError, "error"),
        ("failure", errors.GenerationError, "error"),
        ("full", errors.QueueFullError, None),
    ],
)
def test_however_a_request_ends_it_frees_its_inputs_and_is_counted_once(ending, raised, reason):
    async def play():
        backend, observer = HeldBackend(2 if ending == "full" else 9), RecordingObserver()
        layer = RequestLayer(
            bundle_of(random_pooler("bert")[0]), RequestConfig(), backend, observer
        )
        timeout_s = 0.01 if ending == "deadline" else None
        request = PoolingRequest("r", "embed", [[5, 6]] * 3, timeout_s=timeout_s)
        task = asyncio.create_task(layer.pool(request))
        await asyncio.sleep(0)
        if reason:
            backend.finish_first(pooled=bytes(4 * WIDTH))
        if ending == "abort":
            assert await layer.abort("r")
        {
            "cancel": task.cancel,
            "close": layer.close,
            "failure": lambda: backend.finish_first(error=errors.GenerationError("NaN")),
        }.get(ending, lambda: None)()
        with pytest.raises(raised):
            await task
        assert not backend.sinks and not layer.num_in_flight
        ends = [(r.finish_reasons, r.usage.prompt_tokens) for r in observer.records]
        assert ends == ([((reason,), 2)] if reason else [])
        assert observer.prompt_tokens == (2 if reason else 0)
        layer.close()

    asyncio.run(play())


class DistantBackend(HeldBackend):
    """Its refusals come later, as they do to a door in a process of its own."""

    def submit(self, submissions, sink, *, admitted=False):
        answer = asyncio.get_running_loop().create_future()
        try:
            answer.set_result(super().submit(submissions, sink))
        except errors.QueueFullError as error:
            answer.set_exception(error)
        return answer


@pytest.mark.parametrize("kind", [HeldBackend, DistantBackend])
@pytest.mark.parametrize("ending", ["stop", "abort", "crowded out"])
def test_a_request_larger_than_the_queue_is_fed_in_as_its_inputs_finish(kind, ending):
    class Echoing(kind):
        def submit(self, submissions, sink, *, admitted=False):
            echoes[submissions[0].sequence_id] = submissions[0].prompt.ids[1]
            return super().submit(submissions, sink)

    async def play():
        backend, observer = Echoing(130), RecordingObserver()
        bundle = bundle_of(random_pooler("bert")[0])
        layer = RequestLayer(bundle, RequestConfig(), backend, observer)
        inputs = [[0, number, 2] for number in range(300)]
        task = asyncio.create_task(layer.pool(PoolingRequest("r", "embed", inputs)))
        while len(backend.sinks) < backend.room and not task.done():
            await asyncio.sleep(0)
        if ending == "abort":
            await layer.abort("r")
        backend.room *= ending == "stop"
        while not task.done():
            await asyncio.sleep(0)
            if backend.sinks:
                backend.finish_first(pooled=row(echoes[min(backend.sinks)]))
        assert not backend.sinks and not layer.num_in_flight
        [record] = observer.records
        billed = {"stop": 900, "abort": 0, "crowded out": 390}[ending]
        assert record.usage.prompt_tokens == observer.prompt_tokens == billed
        layer.close()
        return task

    def row(number):
        return array("f", [number] * WIDTH).tobytes()

    echoes = {}
    task = asyncio.run(play())
    if ending == "stop":
        assert task.result().values == [row(number) for number in range(300)]
    else:
        wanted = errors.UnavailableError if ending == "abort" else errors.QueueFullError
        assert type(task.exception()) is wanted


def test_the_async_client_is_a_request_service(embedder):
    async def ask(request):
        async with AsyncClient(embedder.address) as client:
            return await client.pool(request)

    request = PoolingRequest("r", "score", [TextPair("a", text) for text in TEXTS], dimensions=8)
    ours, theirs = asyncio.run(ask(request)), embedder.run(embedder.layer.pool(request))
    assert (ours.values, ours.token_ids) == (theirs.values, theirs.token_ids)
    with pytest.raises(errors.InvalidRequestError, match=r"inputs\[0\] has at least"):
        asyncio.run(ask(PoolingRequest("r", "embed", [LONG])))
