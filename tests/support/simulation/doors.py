"""Where clients come in: at the router's own door, or at one of several in other processes."""

from itertools import count

from lockstep.cluster.router.decisions.doors import DoorAccount
from lockstep.cluster.router.decisions.register import Register
from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.errors import LockstepError
from tests.support.simulation.network import Pipe

_IDS_PER_DOOR = 1 << 24


class CheckedRegister:
    """One router's real register, beside a plain list of what it has let in."""

    def __init__(self):
        self.real = Register()
        self.inside = []

    def enter(self, client, door, now):
        self.real.enter(client.key, client.sender, door, now)
        self.inside.append((client, door))
        tenant = client.sender.tenant
        assert sum(c.key == client.key for c, _ in self.inside) == 1, "an id was let in twice"
        if (most := tenant.max_concurrent_requests) is not None:
            held = sum(c.sender.tenant is tenant for c, _ in self.inside)
            assert held <= most, "a tenant passed its limit"

    def leave(self, client, door, now):
        self.real.leave(client.key, client.sender, door)
        self.real.bill(client.sender.tenant, client.tokens, now)
        self.inside = [entry for entry in self.inside if entry[0] is not client]


class OwnDoor:
    """The door in the router's process."""

    def __init__(self, router, network, register=None):
        self.router, self.ledger, self.sequence_ids = router, router.ledger, router.sequence_ids
        self._network, self._register = network, register

    @property
    def alive(self):
        return self.router.alive

    def submit(self, client, submissions, admitted):
        def sink(update):
            client.check_at_router(update)
            client.take(update)

        try:
            if self._register and not admitted:
                self._register.enter(client, 0, self._network.now)
            self.router.core.submit(submissions, sink, admitted, self._network.now)
        except LockstepError as error:
            assert not admitted
            client.on_refused(error)
        else:
            if not admitted:
                client.on_admitted()

    def leave(self, client, sequence_ids):
        self.router.core.abort(sequence_ids, self._network.now)
        if self._register:
            self._register.leave(client, 0, self._network.now)


class Door:
    """A door in a process of its own, and the router's real account of it."""

    def __init__(self, doors, router, number):
        self.router, self.ledger = router, Ledger(0)
        self.sequence_ids = count(number * _IDS_PER_DOOR)
        self._doors, self._network, self._register = doors, doors.network, doors.register
        self._up, self._down = Pipe(self._network), Pipe(self._network)
        self._clients = {}  # by sequence id
        self._killed = self._lost = False
        self._account = DoorAccount(number, self._register.real, self._wake)
        self._backend = _Backend(router, self._network)

    @property
    def alive(self):
        return self.router.alive and not self._killed

    def kill(self):
        """The router learns of it at once, or later from its silence."""
        self._killed = True
        self._doors.under_way += 1
        self._network.after(self._network.rng.choice((0.0, 1.0)), self._arrive, self._lose, ())

    def submit(self, client, submissions, admitted):
        self._clients.update((submission.sequence_id, client) for submission in submissions)
        self._tell(self._submit, client, submissions, admitted)

    def leave(self, client, sequence_ids):
        for sequence_id in sequence_ids:
            del self._clients[sequence_id]
        self._tell(self._account.abort, sequence_ids)
        self._tell(self._register.leave, client, self._account.number, self._network.now)
        if (entries := self.ledger.take()) is not None:
            self._tell(self.router.ledger.absorb, entries)

    def _tell(self, action, *args):
        self._doors.under_way += 1
        self._up.send(self._arrive, action, args)

    def _receive(self, updates):
        for update in updates if self.alive else ():
            if (client := self._clients.get(update.sequence_id)) is not None:
                client.take(update)
        if self.alive:
            self._tell(self._account.acknowledge, 1)

    def _answer(self, action, *args):
        if self.alive:
            action(*args)

    # In the router's process.

    def _arrive(self, action, args):
        self._doors.under_way -= 1
        if self.router.alive and not self._lost:
            action(*args)

    def _submit(self, client, submissions, admitted):
        try:
            if not admitted:
                self._register.enter(client, self._account.number, self._network.now)
            self._backend.client = client
            self._account.submit(self._backend, submissions, admitted)
        except LockstepError as error:
            assert not admitted
            self._down.send(self._answer, client.on_refused, error)
        else:
            if not admitted:
                self._down.send(self._answer, client.on_admitted)

    def _wake(self):
        self._network.after(0, self._send_updates)

    def _send_updates(self):
        if self.router.alive and (updates := self._account.next_batch()):
            self._down.send(self._receive, updates)

    def _lose(self):
        self._lost = True
        self._account.lose()
        inside, number = self._register.inside, self._account.number
        inside[:] = [entry for entry in inside if entry[1] != number]


class _Backend:
    """A router as a `TokenBackend`. `client` is the sender of the next submission."""

    def __init__(self, router, network):
        self.client = None
        self._router, self._network = router, network

    def submit(self, submissions, sink, *, admitted=False):
        client = self.client

        def check_and_take(update):
            client.check_at_router(update)
            sink(update)

        self._router.core.submit(submissions, check_and_take, admitted, self._network.now)

    def abort(self, sequence_ids):
        self._router.core.abort(sequence_ids, self._network.now)


class Doors:
    """A cluster's doors. One that dies is replaced, and all are when the router is."""

    def __init__(self, cluster, size):
        self.network = cluster.network
        self.under_way = 0  # messages to a router
        self._cluster, self._size, self._router = cluster, size, None
        self._numbers = count(1)

    def pick(self):
        if self._router is not self._cluster.router:
            self._router, self.register = self._cluster.router, CheckedRegister()
            self._open = [self._new_door() for _ in range(self._size)]
        return self.network.rng.choice(self._open)

    def kill_one(self):
        if self._size > 1:
            (door := self.pick()).kill()
            self._open[self._open.index(door)] = self._new_door()

    def check_rest(self):
        self.pick()
        assert not (len(self.register.real) or self.register.real.in_flight()), "an id leaked"
        assert not self._router.core._dispatcher.waiting.shares._levels, "a share leaked"

    def _new_door(self):
        if self._size == 1:
            return OwnDoor(self._router, self.network, self.register)
        return Door(self, self._router, next(self._numbers))
