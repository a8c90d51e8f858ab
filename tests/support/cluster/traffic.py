"""Steady streams against a cluster while something is done to it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.cluster.clusters import until


class Reply(NamedTuple):
    """All of a reply's bits, and each fingerprint that its pieces named."""

    fingerprints: frozenset
    token_ids: tuple
    logprobs: tuple


def reply_to(client, prompt, params, model):
    deltas = list(client.stream(prompt, params, model=model))
    choices = [choice for delta in deltas for choice in delta.choices]
    return Reply(
        frozenset(delta.system_fingerprint for delta in deltas),
        tuple(token for choice in choices for token in choice.token_ids),
        tuple(p[t].logprob for c in choices for t, p in zip(c.token_ids, c.logprobs, strict=True)),
    )


def replies_to(client, requests, model):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: reply_to(client, *request, model), requests))


@contextlib.contextmanager
def streaming(client, requests, model):
    """Send each request again and again, from before the block to after it. Any failure is raised.

    Gives the list of replies that each request has had.
    """
    replies, ended = [[] for _ in requests], threading.Event()

    def repeat(request, heard):
        while not ended.is_set():
            heard.append(reply_to(client, *request, model))
        heard.append(reply_to(client, *request, model))

    with ThreadPoolExecutor(len(requests)) as pool:
        streams = [pool.submit(repeat, *pair) for pair in zip(requests, replies, strict=True)]
        try:
            until(lambda: all(replies) or any(s.done() for s in streams), "every stream flows")
            yield replies
        finally:
            ended.set()
        for stream in streams:
            stream.result()


def check_each_is_of_one_edition(replies, before, after):
    """Each request got `before`'s reply, and from some point on only `after`'s."""
    for heard, old, new in zip(replies, before, after, strict=True):
        assert len(old.fingerprints) == len(new.fingerprints) == 1
        moved = heard.index(new)
        assert heard[0] == old and heard == [old] * moved + [new] * (len(heard) - moved)
