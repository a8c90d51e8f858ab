import pytest

from lockstep.cluster.router.decisions.register import Register
from lockstep.protos.errors import DuplicateRequestError, TenantLimitError
from lockstep.protos.tenants import DEFAULT_TENANT, Sender, Tenant

PAIR = Tenant("pair", max_concurrent_requests=2)
THRIFTY = Tenant("thrifty", tokens_per_minute=600)


def test_all_the_prompts_of_one_call_take_one_place_and_each_door_numbers_its_own_calls():
    register = Register()
    for key in "abc":
        register.enter(key, Sender(PAIR, 1), 1, 0.0)
    register.enter("d", Sender(PAIR, 1), 2, 0.0)
    register.leave("a", Sender(PAIR, 1), 1)
    with pytest.raises(TenantLimitError, match="2 requests in flight"):
        register.enter("e", Sender(PAIR, 2), 1, 0.0)
    register.lose_door(1)
    register.enter("b", Sender(PAIR, 2), 3, 0.0)
    assert (register.in_flight(), register.door_of("b")) == ({"pair": 2}, 3)


def test_a_refused_twin_does_not_take_the_id_from_its_holder():
    register = Register()
    register.enter(key := PAIR.own("x"), Sender(PAIR, 1), 1, 0.0)
    for visit, door in ((2, 1), (1, 2)):
        with pytest.raises(DuplicateRequestError, match="'x'"):
            register.enter(key, Sender(PAIR, visit), door, 0.0)
        register.leave(key, Sender(PAIR, visit), door)
    assert register.door_of(key) == 1


@pytest.mark.parametrize("tokens", [600, 605, 610, 100_000])
def test_a_tenant_is_let_in_when_it_was_told_and_not_a_second_sooner(tokens):
    register = Register()
    register.bill(THRIFTY, tokens, 1000.0)
    with pytest.raises(TenantLimitError) as refusal:
        register.enter("a", Sender(THRIFTY, 1), 0, 1000.0)
    with pytest.raises(TenantLimitError):
        register.enter("a", Sender(THRIFTY, 1), 0, 1000.0 + refusal.value.retry_after_s - 1)
    register.enter("a", Sender(THRIFTY, 1), 0, 1000.0 + refusal.value.retry_after_s)


def test_an_idle_day_saves_up_one_minute_of_tokens():
    register = Register()
    register.bill(THRIFTY, 1, 0.0)
    register.bill(THRIFTY, 600, 86_400.0)
    with pytest.raises(TenantLimitError):
        register.enter("a", Sender(THRIFTY, 1), 0, 86_400.0)


def test_no_choice_of_a_salt_or_an_id_gives_another_tenants():
    tenants = [DEFAULT_TENANT, Tenant("a"), Tenant("ab")]
    texts = {"", "b", "\0", "a\0"}
    texts |= {tenant.own(text) for tenant in tenants for text in texts}
    owned = {tenant.own(text): (tenant, text) for tenant in tenants for text in texts}
    assert len(owned) == len(tenants) * len(texts)
    assert all(tenant.chosen(own) == text for own, (tenant, text) in owned.items())
