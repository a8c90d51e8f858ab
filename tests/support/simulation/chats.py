"""Multi-turn chats over groups that do not fail, to compare routing policies."""

from lockstep.protos.config import RouterConfig
from lockstep.protos.tokens.sequences import TokenSampling
from tests.support.engine.fake_engine import VOCAB_SIZE
from tests.support.simulation.clients import Client
from tests.support.simulation.network import Network
from tests.support.simulation.processes import Cluster, Shape

GROUPS, CHATS, TURNS = 4, 24, 8
SYSTEM_TOKENS, MESSAGE_TOKENS, REPLY_TOKENS = 32, 64, 12


def prompt_tokens(policy, seats=8, think_s=1.0, seed=0):
    """Those that groups compute, and those that they copy. No pool has to evict any."""
    network = Network(seed)
    rng = network.rng
    shape = Shape(GROUPS, 2048, 16, seats, 256, 1024, RouterConfig(routing_policy=policy))
    cluster, finished = Cluster(network, shape), []

    def tokens(length):
        return tuple(rng.choices(range(8, VOCAB_SIZE), k=length))

    def turn(history, turns_left):
        if not turns_left:
            finished.append(history)
            return
        prompt_ids = history + tokens(MESSAGE_TOKENS)
        client = Client(cluster, prompt_ids, TokenSampling(REPLY_TOKENS, ignore_eos=True))
        client.on_end = lambda: turn(prompt_ids + client.output_ids, turns_left - 1)
        network.after(rng.uniform(0, think_s), client.send)

    network.run(0.1)
    system = tokens(SYSTEM_TOKENS)
    for _ in range(CHATS):
        turn(system, TURNS)
    network.run(3600, done=lambda: len(finished) == CHATS)
    assert len(finished) == CHATS
    loads = [leader.engine.load for leader in cluster.listed.values()]
    computed = sum(load.prefix_query_tokens - load.prefix_hit_tokens for load in loads)
    return computed, shape.page_size * sum(load.pages_from_groups for load in loads)
