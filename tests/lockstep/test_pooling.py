"""`LLM.embed`, `score` and `classify`: real models, pairs, templates, truncation and refusals."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional

from lockstep import LLM, InvalidRequestError, PoolingParams, TextPair
from lockstep.cluster.apis.pooling.embeddings import parse_cohere
from lockstep.protos.text.notices import RequestWarning
from tests.support.models.poolers import (
    MINILM,
    RERANKER,
    outputs_of,
    random_pooler,
    with_modules,
)

TEXTS = ["How many people live in Berlin?", "", "Ça va? 你好 [SEP] 🙂", "A long tale. " * 90]
QUERY, DOCUMENTS = TEXTS[0], ["Berlin has 3.5 million inhabitants.", *TEXTS[1:]]
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'query' %}Q:{% elif m.role == 'document' %}D:"
    "{% endif %}{{ m.content }};{% endfor %}Answer:"
)
start = partial(LLM, device="cpu", num_threads=1)


def close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), torch.as_tensor(theirs), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def embedder():
    with start(random_pooler("bert")[0]) as llm:
        yield llm


def test_a_published_embedder_gives_the_normalized_mean_of_256_tokens():
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    with start(MINILM) as llm:
        outputs = llm.embed(TEXTS, truncate_prompt_tokens=-1)
        [short] = llm.embed(QUERY, pooling_params=PoolingParams(dimensions=32))
    for text, output in zip(TEXTS, outputs, strict=True):
        ids = tokenizer(text, truncation=True, max_length=256).input_ids
        assert output.prompt_token_ids == ids
        close(output.outputs.embedding, functional.normalize(outputs_of(model, ids).mean(0), dim=0))
    whole = torch.tensor(outputs[0].outputs.embedding)
    close(short.outputs.embedding, functional.normalize(whole[:32], dim=0))


def test_a_published_reranker_gives_its_logits_and_cuts_pairs_as_its_tokenizer_does():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    queries = [QUERY, TEXTS[3], TEXTS[3] + "end", TEXTS[3], QUERY]
    documents = [DOCUMENTS[0], QUERY, TEXTS[3], TEXTS[3], TEXTS[3]]
    with start(RERANKER) as llm:
        outputs = llm.score(queries, documents, truncate_prompt_tokens=40)
        [squashed] = llm.score(QUERY, DOCUMENTS[0], use_activation=True)
    for query, document, output in zip(queries, documents, outputs, strict=True):
        given = tokenizer(query, document, truncation=True, max_length=40)
        assert output.prompt_token_ids == given.input_ids
        close([output.outputs.score], outputs_of(model, given.input_ids, given.token_type_ids))
    close(squashed.outputs.score, torch.tensor(outputs[0].outputs.score).sigmoid())


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({"num_labels": 3}, lambda x: x.softmax(0)),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1}, torch.sigmoid),
    ],
)
def test_a_classifier_gives_probabilities_or_else_logits(settings, activation):
    folder, model = random_pooler("llama", "ForSequenceClassification", **settings)
    with start(folder) as llm:
        [output], [raw] = llm.classify(QUERY), llm.classify([5, 6, 1, 1], use_activation=False)
        with pytest.raises(InvalidRequestError, match="' cannot embed; it can classify"):
            llm.embed(QUERY)
    close(output.outputs.probs, activation(outputs_of(model, output.prompt_token_ids)))
    close(raw.outputs.probs, outputs_of(model, [5, 6, 1, 1]))


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_reranks_by_its_logits_through_its_template(tied):
    folder, model = random_pooler("qwen3", "ForCausalLM", tie_word_embeddings=tied)
    published = with_modules(
        folder,
        ("LogitScore", {"true_token_id": 67, "false_token_id": 68}, None),
        config_sentence_transformers={
            "prompts": {"query": "Judge"},
            "default_prompt_name": "query",
        },
    )
    (published / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    with start(published) as llm:
        outputs = llm.score("Who?", ["Me", TEXTS[3]], truncate_prompt_tokens=40)
        short, cut = (llm.get_tokenizer().decode(each.prompt_token_ids) for each in outputs)
    assert short == "Judge;Q:Who?;D:Me;Answer:"
    assert cut.startswith("Judge;Q:Who?;D:A long") and cut.endswith(";Answer:")
    assert len(outputs[1].prompt_token_ids) == 40
    for output in outputs:
        logits = outputs_of(model, output.prompt_token_ids)[-1]
        close(output.outputs.score, (logits[67] - logits[68]).sigmoid())
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["b", "a"],
    }
    with start(folder, hf_overrides=overrides, chat_template=PAIR_TEMPLATE, task="score") as llm:
        assert llm.score("Who?", "Me", instruction="Judge")[0].outputs == outputs[0].outputs


def test_an_embedder_scores_by_cosine(embedder):
    query, *others = (torch.tensor(o.outputs.embedding) for o in embedder.embed(TEXTS[:3]))
    scores = [output.outputs.score for output in embedder.score(QUERY, TEXTS[1:3])]
    close(scores, functional.cosine_similarity(query[None], torch.stack(others)))


def test_a_large_call_keeps_its_order_and_its_bits(embedder):
    texts = [f"text {number}" for number in range(700)]
    params = [PoolingParams(dimensions=4 if number == 300 else None) for number in range(700)]
    outputs = embedder.embed(texts, pooling_params=params, use_tqdm=False)
    assert outputs[300].outputs.hidden_size == 4
    assert all(outputs[i].outputs == embedder.embed(texts[i])[0].outputs for i in (0, 256, 699))
    assert embedder.embed([]) == []


def test_truncation_keeps_the_frame_and_reads_little_of_a_huge_text(embedder):
    def ids(text, **options):
        return embedder.embed(text, **options)[0].prompt_token_ids

    huge, (first, *body, last) = "xyz" + " w" * 2_000_000 + "123", ids("xyz w w123")
    assert ids(huge, truncate_prompt_tokens=5) == [first, *body[:3], last]
    assert ids(huge, truncate_prompt_tokens=5, truncation_side="left") == [first, *body[-3:], last]
    assert ids(list(range(10, 250)), truncate_prompt_tokens=999) == list(range(10, 212))


@pytest.mark.parametrize(
    ("prompts", "options", "named"),
    [
        (["a"] * 300 + [TEXTS[3]], {}, r"inputs\[300\] has at least \d+ tokens.* 202 tokens"),
        (["a", [5, 301]], {}, r"inputs\[1\] holds 301.*check_embedding_ctx_length"),
        (["a", "\ud800"], {}, r"inputs\[1\] has a lone surrogate"),
        ([""], {"add_special_tokens": False}, r"inputs\[0\] must not be empty"),
        ([TextPair("a", "b")], {}, r"inputs\[0\] must be text or token ids"),
        ("a", {"dimensions": 49}, "dimensions must be between 1 and 48"),
        ("abc", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens must be above 2"),
        ("a", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be -1"),
        ("a", {"prompt_name": "title"}, "prompt_name must be one of query, document"),
        ("a", {"prompt_name": "query", "instruction": "Find"}, "instruction cannot"),
        ("a", {"pooling_params": {}}, "pooling_params must be PoolingParams"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, prompts, options, named):
    with pytest.raises(InvalidRequestError, match=named):
        embedder.embed(prompts, use_tqdm=False, **options)


def test_ids_without_their_special_tokens_are_warned_of(embedder):
    with pytest.warns(RequestWarning, match="may be another tokenizer's"):
        embedder.embed([5, 6, 7])


def test_each_of_coheres_input_types_finds_the_checkpoints_prompt():
    prompts = {"query": "Q", "passage": "P", "Classification": "C", "clustering": "K"}
    folder = with_modules(
        random_pooler("bert")[0],
        ("Pooling", {"pooling_mode": "mean"}, None),
        config_sentence_transformers={"prompts": prompts},
    )
    kinds = ("search_query", "search_document", "classification", "clustering")
    with start(folder) as llm:
        for kind, prompt in zip(kinds, prompts.values(), strict=True):
            name = parse_cohere(2, {"texts": ["a"], "input_type": kind}).request.prompt_name
            assert llm.embed("a", prompt_name=name)[0].outputs == llm.embed(f"{prompt}a")[0].outputs


def test_an_embedder_does_not_generate(embedder):
    with pytest.raises(InvalidRequestError, match="' cannot generate; it can embed and score"):
        embedder.generate("Hello", use_tqdm=False)


def test_an_embedder_sleeps_and_takes_a_trainers_weights():
    (folder, _), ids = random_pooler("bert"), [5, 6, 7]
    trained = copy.deepcopy(random_pooler("bert")[1])
    trained.embeddings.LayerNorm.bias.data += 1
    with start(folder) as llm:
        [before] = llm.embed(ids)
        llm.sleep()
        llm.update_weights(trained.named_parameters())
        llm.wake_up()
        [after] = llm.embed(ids)
    close(after.outputs.embedding, outputs_of(trained, ids).mean(0))
    assert after.system_fingerprint != before.system_fingerprint
