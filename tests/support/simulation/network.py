"""A seeded clock, and the two kinds of connection between processes."""

import heapq
import random
from itertools import count


class Network:
    """Runs events in the order of their simulated times. All chance comes from `rng`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.hostile = False
        self._events = []
        self._numbers = count()

    def at(self, time_s, action, *args):
        heapq.heappush(self._events, (time_s, next(self._numbers), action, args))

    def after(self, delay_s, action, *args):
        self.at(self.now + delay_s, action, *args)

    def latency_s(self):
        slow = self.hostile and self.rng.random() < 0.03
        return self.rng.uniform(0, 0.4 if slow else 0.004)

    def call(self, action, *args):
        """A call between actors. It may be lost, repeated, or overtaken by later ones."""
        copies = self.rng.choice((0, 1, 1, 1, 1, 2, 3)) if self.hostile else 1
        for _ in range(copies):
            late = self.hostile and self.rng.random() < 0.15
            self.after(self.rng.uniform(0, 2) if late else self.latency_s(), action, *args)

    def run(self, until_s, done=lambda: False):
        while self._events and self._events[0][0] <= until_s and not done():
            self.run_next()

    def run_next(self):
        assert self._events, "everything waits, and nothing is due"
        self.now, _, action, args = heapq.heappop(self._events)
        action(*args)


class Pipe:
    """One direction of a gRPC stream. It delays and can be cut, but keeps its order."""

    def __init__(self, network):
        self.cut = False
        self._network = network
        self._last_s = 0.0

    def send(self, action, *args):
        if not self.cut:
            self._last_s = max(self._last_s, self._network.now + self._network.latency_s())
            self._network.at(self._last_s, action, *args)
