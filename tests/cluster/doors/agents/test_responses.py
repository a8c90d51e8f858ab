"""What is particular to the Responses API."""

import itertools
import json

import openai
import pydantic
import pytest

from lockstep.cluster.apis.responses import items
from lockstep.cluster.apis.responses.store import ResponseStore, Stored
from lockstep.protos.config import RequestConfig
from lockstep.protos.tenants import Owner
from tests.support.agents import WEATHER, ResponsesAgent, written_call
from tests.support.doors import HELLO

FUNCTION = {"type": "function", **WEATHER}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[a-z\\n"]+/'},
}
THINKS_AND_CALLS = f"<think>Hm.</think>Wait.{written_call('weather', city='Paris')}"
NOTICE = "X-Lockstep-Notice"


def responses(site, key="none"):
    return ResponsesAgent(site.url, "scripted", api_key=key).client.responses


def test_a_streams_events_are_numbered_in_order_and_add_up_to_the_stored_response(model):
    api = responses(model(THINKS_AND_CALLS))
    events = list(api.create(input="Hi", tools=[FUNCTION], stream=True))
    names = [
        name.removeprefix("response.") for name, _ in itertools.groupby(e.type for e in events)
    ]
    parts = [
        f"output_item.added content_part.added {kind}.delta {kind}.done content_part.done "
        "output_item.done"
        for kind in ("reasoning_text", "output_text")
    ]
    assert " ".join(names) == (
        f"created in_progress {' '.join(parts)} output_item.added function_call_arguments.delta "
        "function_call_arguments.done output_item.done completed"
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert [e.item for e in events if e.type.endswith("item.done")] == final.output
    said = [
        "".join(e.delta for e in events if hasattr(e, "delta") and e.item_id == item.id)
        for item in final.output
    ]
    assert said == ["Hm.", "Wait.", '{"city": "Paris"}']
    assert api.retrieve(final.id) == final and final.system_fingerprint == "fp_scripted"
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens


def test_previous_response_id_and_references_give_the_prompt_of_the_whole_conversation(model):
    site = model(THINKS_AND_CALLS, pace=9)
    api, asked = responses(site), {"tools": [FUNCTION], "instructions": "New"}
    first = api.create(input="Hi", tools=[FUNCTION], instructions="Old")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sun"}
    opening = {"role": "user", "content": "Hi"}
    api.create(input=[opening, *first.output, result], **asked)
    expected = site.prompt()
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    api.create(input=[opening, *references, result], **asked)
    assert site.prompt() == expected and "Old" not in expected
    second = api.create(input=[result], previous_response_id=first.id, **asked)
    assert site.prompt() == expected and second.previous_response_id == first.id
    api.delete(first.id)
    count = api.input_tokens.count(input="More", previous_response_id=second.id, **asked)
    third = api.create(input="More", previous_response_id=second.id, **asked)
    assert site.prompt().startswith(expected + THINKS_AND_CALLS)
    assert count.input_tokens == third.usage.input_tokens


def test_a_response_is_found_only_by_its_key_and_only_while_it_is_stored(model):
    site = model()
    mine, other = responses(site, "mine"), responses(site, "other")
    kept, unkept, deleted = (mine.create(input="Hi", store=store) for store in (True, False, True))
    mine.delete(deleted.id)
    for api, reply in [(other, kept), (mine, unkept), (mine, deleted)]:
        for action in (api.retrieve, api.delete):
            with pytest.raises(openai.NotFoundError):
                action(reply.id)
        with pytest.raises(openai.BadRequestError) as raised:
            api.create(input="Hi", previous_response_id=reply.id)
        assert raised.value.param == "previous_response_id"
        with pytest.raises(openai.BadRequestError, match=r"input\[0\].id"):
            api.create(input=[{"id": reply.output[0].id}])
    assert site.ask(f"/v1/responses/{kept.id}", None, {"x-api-key": "mine"}).status == 200
    assert (kept.store, unkept.store) == (True, False)


def test_the_servers_options_bound_the_store(model, monkeypatch):
    api = responses(model(response_store_mib=0.01))
    first, *_, last = (api.create(input="Hi") for _ in range(5))
    assert not api.create(input="Hi", metadata={"a": "b" * 20_000}).store
    assert api.retrieve(last.id) == last
    with pytest.raises(openai.NotFoundError):
        api.retrieve(first.id)
    monkeypatch.setattr(items, "MAX_RECALLED_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match="over 1000 bytes"):
        api.create(input=[{"id": last.output[0].id}] * 20)
    brief = responses(model(response_store_ttl_s=1e-9))
    with pytest.raises(openai.NotFoundError):
        brief.retrieve(brief.create(input="Hi").id)
    reply = model(response_store_mib=0).ask("/v1/responses", {"input": "Hi", "store": True})
    assert reply.body["store"] is False and "store has no effect" in reply.headers[NOTICE]


def test_the_store_forgets_the_oldest_and_the_expired_and_counts_its_bytes():
    entry, now_s = Stored(b"a" * 100, b"[]", {"id": b"{}"}), 0
    store = ResponseStore(3 * entry.size_bytes, 10, lambda: now_s)
    owner = Owner("default", b"key")

    def held():
        return [name for name in "abcd" if store.get(owner, name)]

    for now_s, name in enumerate("abcd"):  # noqa: B007
        assert store.put(owner, name, entry)
    assert held() == ["b", "c", "d"]
    assert store.delete(owner, "c") and not store.delete(Owner("default", b"other"), "d")
    now_s = 11
    assert held() == ["d"] and store.size_bytes == entry.size_bytes
    now_s = 13
    store.trim()
    assert store.size_bytes == 0


def test_no_tenant_pushes_out_the_responses_of_one_that_holds_less():
    entry = Stored(b"a" * 100, b"[]", {})
    store = ResponseStore(6 * entry.size_bytes, 10, lambda: 0)

    def put(tenant, count):
        assert all(store.put(Owner(tenant), str(number), entry) for number in range(count))

    def held(tenant):
        return [number for number in range(20) if store.get(Owner(tenant), str(number))]

    put("quiet", 2)
    put("busy", 20)
    assert (held("quiet"), held("busy")) == ([0, 1], [16, 17, 18, 19])
    put("late", 20)
    assert (held("quiet"), held("busy"), held("late")) == ([0, 1], [18, 19], [18, 19])
    assert store.size_bytes == store.max_bytes


def test_a_thought_comes_back_in_whichever_field_the_client_kept(model):
    site = model("<think>Hm é.</think>Yes")
    api = responses(site)
    thought, message = api.create(input="Hi", include=["reasoning.encrypted_content"]).output
    for kept in (
        {"content": thought.content},
        {"id": thought.id},
        {"encrypted_content": thought.encrypted_content},
        {"summary": [{"type": "summary_text", "text": "Hm é."}], "encrypted_content": "theirs"},
    ):
        api.create(
            input=[{"type": "reasoning", **kept}, message, {"role": "user", "content": "So"}]
        )
        assert "<think>Hm é.</think>Yes" in site.prompt()


def test_tools_of_one_name_are_told_apart_by_their_namespaces(model):
    site = model(written_call("moon.weather", city="Tycho"))
    tools = [
        {"type": "namespace", "name": name, "description": f"On the {name}", "tools": [FUNCTION]}
        for name in ("earth", "moon")
    ]
    api = responses(site)
    (call,) = api.create(input="Hi", tools=tools).output
    assert (call.namespace, call.name) == ("moon", "weather") and "On the moon" in site.prompt()
    api.create(input=[call], tools=tools)
    assert site.backend.script in site.prompt()


def test_tools_that_are_loaded_later_leave_the_head_of_the_prompt_as_it_was(model):
    site = model(written_call("tool_search", query="sky"))
    api = responses(site)
    tools = [{"type": "tool_search", "execution": "client"}, FUNCTION | {"defer_loading": True}]
    *_, last = api.create(input="Hi", tools=tools, stream=True)
    (search,) = last.response.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "sky"})
    before = site.prompt() + site.backend.script
    assert "weather" not in before
    found = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id}
    moon = {"type": "namespace", "name": "moon", "tools": [FUNCTION]}
    added = {"type": "additional_tools", "role": "developer", "tools": [moon]}
    site.backend.script = written_call("moon.weather", city="Tycho")
    (call,) = api.create(
        input=[found | {"tools": tools[1:]}, added],
        tools=tools,
        previous_response_id=last.response.id,
    ).output
    assert site.prompt().startswith(before) and site.prompt().count(WEATHER["description"]) == 2
    assert (call.namespace, call.name) == ("moon", "weather")
    api.create(input="Hi", tools=[{"type": "tool_search"}, tools[1]])
    assert WEATHER["description"] in site.prompt()  # no hosted search could find it


def test_a_deferred_tool_of_an_opening_item_is_defined_when_a_search_finds_it(model):
    site = model(written_call("tool_search", query="sky"))
    api, deferred = responses(site), FUNCTION | {"defer_loading": True}
    search = {"type": "tool_search", "execution": "client"}
    opening = {"type": "additional_tools", "role": "developer", "tools": [deferred, search]}
    only_search = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]}
    first = api.create(input=[opening, *HELLO], tool_choice=only_search)
    assert "weather" not in site.prompt()
    found = search | {"type": "tool_search_output", "call_id": first.output[0].call_id}
    api.create(input=[found | {"tools": [deferred]}], previous_response_id=first.id)
    assert site.prompt().count(WEATHER["description"]) == 1


def test_text_inside_a_custom_call_leaves_it_one_call(model):
    site = model(written_call("note", input="a", colour="red"))
    tools = [{"type": "custom", "name": "note"}]
    with responses(site).stream(model="scripted", input="Hi", tools=tools) as events:
        streamed = events.get_final_response()
    whole = responses(site).create(input="Hi", tools=tools)
    for reply in (streamed, whole):
        calls = [item for item in reply.output if item.type != "message"]
        assert [(call.name, call.input) for call in calls] == [("note", "a")]
    assert streamed.output_text == whole.output_text != ""


def test_only_a_responses_text_counts_against_what_a_next_turn_may_bring_back(model, monkeypatch):
    site = model("<think>Hm.</think>Hello there")
    api, include = responses(site), ["reasoning.encrypted_content"]
    first = api.create(input="Hi", top_logprobs=20, include=include)
    monkeypatch.setattr(items, "MAX_RECALLED_BYTES", 1000)
    api.create(input="More", previous_response_id=first.id)
    assert site.backend.script in site.prompt()
    assert api.retrieve(first.id).output[1].content[0].logprobs


def test_a_route_that_we_lack_is_not_taken_for_an_id(model):
    assert model().ask("/v1/responses/compact", {"input": "Hi"}).status == 404


def test_a_custom_tool_is_held_to_its_grammar_and_its_input_is_plain_text(model):
    site = model(written_call("patch", input='+a\n"b'))
    api = responses(site)
    *events, last = api.create(input="Hi", tools=[PATCH], stream=True)
    (call,) = last.response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '+a\n"b')
    assert "".join(e.delta for e in events if e.type.endswith("call_input.delta")) == call.input
    assert site.last().task.grammar is not None
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    api.create(input=[call, result], tools=[PATCH])
    assert site.backend.script in site.prompt()


def test_what_a_provider_would_run_is_left_out_and_named(model):
    site = model()
    body = {
        "input": [
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            {"type": "program", "id": "pr_1"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
        ],
        "tools": [{"type": "web_search"}, {"type": "mcp", "authorization": "secret"}, FUNCTION],
        "tool_choice": {"type": "web_search"},
        "include": ["web_search_call.results"],
    }
    status, headers, reply = site.ask("/v1/responses", body)
    assert status == 200 and [tool["name"] for tool in reply["tools"]] == ["weather"]
    for name in ("'web_search'", "'mcp'", "'web_search_call'", "'input_image'", "tool_choice"):
        assert name in headers[NOTICE]
    assert "'program'" in headers[NOTICE] and "include has no effect" in headers[NOTICE]
    assert "web_search" not in site.prompt() and "[input_image left out" in site.prompt()


def test_text_format_constrains_as_response_format_does(model):
    class City(pydantic.BaseModel):
        name: str

    site = model('{"name": "Paris"}', config=RequestConfig(reasoning_parser="auto"))
    assert responses(site).parse(input="Hi", text_format=City).output_parsed == City(name="Paris")
    grammar = site.last().task.grammar
    schema = {
        "name": "City",
        "strict": True,
        "schema": City.model_json_schema() | {"additionalProperties": False},
    }
    site.chat(response_format={"type": "json_schema", "json_schema": schema})
    assert grammar is not None and site.last().task.grammar == grammar


def test_a_limit_makes_a_response_incomplete_and_logprobs_are_a_chats(model):
    site = model()
    asked = {"input": "Hi", "max_output_tokens": 3, "top_logprobs": 2}
    *events, last = responses(site).create(**asked, stream=True)
    chat = site.chat(max_tokens=3, logprobs=True, top_logprobs=2).body["choices"][0]
    for reply in (responses(site).create(**asked), last.response):
        assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
        assert reply.incomplete_details.reason == "max_output_tokens"
        assert reply.to_dict()["output"][0]["content"][0]["logprobs"] == chat["logprobs"]["content"]
    assert sum(len(e.logprobs) for e in events if e.type.endswith("text.delta")) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": ""}] * (items.MAX_ITEMS + 1)}, "input"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}, FUNCTION, FUNCTION]}, "tools[2]"),
        (
            {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "g"}},
            "tool_choice.name",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        (
            {"tools": [{"type": "namespace", "name": n, "tools": [FUNCTION] * 300} for n in "ab"]},
            "tools[1].tools[212]",
        ),
        ({"reasoning": {"effort": "lots"}}, "reasoning.effort"),
        ({"instruction": "Hi"}, "instruction"),
        ({"background": True}, "background"),
        ({"top_logprobs": 999}, "top_logprobs"),
        ({"n": 2}, "n"),
        ({"logprob_token_ids": [9]}, "logprob_token_ids"),
        ({"tools": [{"type": "web_search"}, FUNCTION | {"strikt": True}]}, "tools[1].strikt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_path(model, fields, param):
    status, _, reply = model().ask("/v1/responses", {"input": "Hi", **fields})
    error = openai.types.ErrorObject(**reply["error"])
    assert (status, error.param) == (400, param) and error.message.startswith(param), json.dumps(
        reply
    )


def test_a_prompt_that_does_not_fit_has_openais_code(model):
    with pytest.raises(openai.BadRequestError) as raised:
        responses(model(context=64)).create(input="word " * 99)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
