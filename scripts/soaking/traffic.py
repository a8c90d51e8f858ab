"""A soak's clients, who check each reply and keep count of the usage that they are told."""

import contextlib
import http.client
import threading
import time
from collections import Counter
from dataclasses import replace

from soaking.menu import CHAT, RARE

from lockstep import Client, SamplingParams
from lockstep.protos.errors import InvalidRequestError, LockstepError, UnavailableError
from tests.support.cluster.clusters import PATIENCE_S, listen
from tests.support.tenants import key_of
from tests.support.together.callers import HttpError, abandon, send
from tests.support.together.play import QUITTER, metrics_of, usage_of

# A text that long would make the doors' memory swing by more than a leak may add.
BAD_PROMPTS = ("", [], [10**9], [-1], [5] * 300_000)
_COUNTING_S = 10.0  # for a request that has ended to reach the counters
_CUT_OFF = (UnavailableError, OSError, http.client.HTTPException)


def _is_cut_off(error):
    """A request that its client gave up on was left hanging, which no outage excuses."""
    if isinstance(error, HttpError):
        return error.is_unavailable
    return isinstance(error, _CUT_OFF) and not isinstance(error, TimeoutError)


class Traffic:
    """`report` has the `events` and the `problems`."""

    def __init__(self, served, menu, report, clients):
        self.editions = dict.fromkeys(menu, frozenset({0}))  # those that may answer now
        self.sent = []  # how long each request took
        self.calm_spell = object()  # a new one after each fault, and None during it
        self._served, self._menu, self._report = served, menu, report
        self._turns = [threading.Lock() for _ in range(clients)]  # held during a request
        self._outages, self._is_out = 0, False
        self._told, self._counted, self._outages_counted = [], metrics_of(served), 0

    def run(self, client, rng, over, pause_s):
        names = [name for name in self._menu if name != RARE] + 2 * [CHAT]
        while not over.wait(rng.uniform(0, 2 * pause_s)):
            with self._turns[client]:
                dice = rng.random()
                way = self._refused if dice < 0.1 else self._left if dice < 0.3 else self.answered
                start_s = time.monotonic()
                self.send(way, rng.choice(names), rng)
                self.sent.append(time.monotonic() - start_s)

    def send(self, way, name, rng):
        outages, was_out = self._outages, self._is_out
        try:
            self._report.events.append(way(name, rng))
        except (*_CUT_OFF, LockstepError, HttpError, AssertionError) as error:
            if _is_cut_off(error) and (was_out or outages != self._outages):
                self._report.events.append("unavailable while its door or the router restarted")
            else:
                self._report.problems.append(f"{name}: {error!r:.2000}")

    def answered(self, name, rng):
        dish, editions = self._menu[name], self.editions[name]
        index = rng.randrange(len(dish.asks))
        answer = send(self._served, name, ask := dish.asks[index])
        self._told.append(usage_of([ask], [answer]))
        expected = [dish.answers[each][index] for each in editions | self.editions[name]]
        assert answer in expected, f"{ask} got {answer}, and not {expected}"
        return f"whole reply over {ask.api}"

    def _left(self, name, rng):
        abandon(self._served, name, replace(rng.choice(self._menu[name].asks), who=QUITTER))
        return "cancelled"

    def _refused(self, name, rng):
        with Client(self._served.grpc_address, key_of(QUITTER), model=name) as client:
            error = listen(client, rng.choice(BAD_PROMPTS), SamplingParams()).error
        if not isinstance(error, InvalidRequestError):
            raise error or AssertionError("a bad request was served")
        return "bad request"

    @contextlib.contextmanager
    def disturbed(self):
        """For the length of any fault. Then the counters must have risen by what was told."""
        self.calm_spell = None
        yield
        with self.paused():
            self._check_counters()
            self.calm_spell = object()

    @contextlib.contextmanager
    def paused(self):
        """With no client's request in flight."""
        with contextlib.ExitStack() as stack:
            for turn in self._turns:
                assert turn.acquire(timeout=PATIENCE_S), "a request never ended"
                stack.callback(turn.release)
            yield

    @contextlib.contextmanager
    def outage(self):
        """A door or the router is lost, with its requests and the last of their counts."""
        self._is_out, self._outages = True, self._outages + 1
        yield
        time.sleep(5)  # gRPC's clients back off before they connect again.
        self._is_out = False

    def _check_counters(self):
        told, is_exact = sum(self._told, Counter()), self._outages == self._outages_counted
        deadline_s = time.monotonic() + (_COUNTING_S if is_exact else 1.0)
        while True:
            now = metrics_of(self._served)
            rose = {name: now[name] - self._counted[name] for name in told}
            if (is_exact and rose == told) or time.monotonic() > deadline_s:
                break
            time.sleep(0.1)
        if is_exact:
            self._report.events.append("counters compared with the usage")
            if rose != told:
                self._report.problems.append(f"clients were told {told}; the counters rose {rose}")
        self._told, self._counted, self._outages_counted = [], now, self._outages
