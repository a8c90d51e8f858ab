"""The invariant of fairness: no one call keeps a small request waiting."""

from lockstep.cluster.router.decisions.core import IDS_PER_INCARNATION
from lockstep.protos.tokens.sequences import TokenSampling
from tests.support.engine.fake_engine import VOCAB_SIZE
from tests.support.simulation.clients import Client

MOST_STEPS = 3
# From a group's seats and its longest sequence: the prompts, their choices, and their lengths.
LOADS = {
    "choices": lambda seats, longest: (1, 2 * seats, longest // 8, longest // 4),
    "prompts": lambda seats, longest: (3 * seats, 1, longest // 8, longest // 4),
    "long prompts": lambda seats, longest: (4, 1, longest * 3 // 4, 1),
}


def check_fairness(cluster, load):
    """Load a cluster that is at rest with one call, and send a one-token request beside it."""
    network, rng, router = cluster.network, cluster.network.rng, cluster.router
    longest = min(g.engine.capacity.max_sequence_tokens for g in cluster.listed.values())
    prompts, n, prompt_len, max_tokens = LOADS[load](cluster.shape.seats, longest)
    fields = {"n": n, "priority": rng.choice((0, 0, 1)), "call_id": "large"}
    sampling = TokenSampling(max_tokens, temperature=1.0, ignore_eos=True)
    large = []
    for _ in range(prompts * cluster.shape.groups):
        prompt_ids = tuple(rng.choices(range(8, VOCAB_SIZE), k=prompt_len))
        large.append(Client(cluster, prompt_ids, sampling, **fields))
        large[-1].send()
    network.run(network.now + rng.uniform(0, 0.4))
    queued = router.core.view().queued_requests
    small = Client(cluster, (8, 9, 10), TokenSampling(1))
    small.send()
    if small.outcome is None:  # a queue that is at its limit refuses any request
        assert router.core.view().queued_requests == queued, "a small request was queued"
        network.run(network.now + 60, done=lambda: small.outcome)
        sequence_id = router.incarnation * IDS_PER_INCARNATION + small.sequence_ids[0]
        steps = max(g.steps_taken.get(sequence_id, 0) for g in cluster.listed.values())
        assert 0 < steps <= MOST_STEPS, f"a small request took {steps} steps beside {load}"
    for client in large:
        client.cancel()
