import random
import sys

from lockstep.cluster.router.decisions.books import Flight, Ticket
from lockstep.cluster.router.decisions.waiting import WaitingTickets
from lockstep.protos.tokens.prompts import TokenPrompt
from lockstep.protos.tokens.sequences import Submission, TokenSampling


def ticket(i, priority):
    submission = Submission(i, TokenPrompt((1, 2)), TokenSampling(1), priority=priority)
    made = Ticket(submission, print, 0.0)
    made.flights[i] = Flight(submission, made, 0)
    return made


def test_tickets_leave_by_priority_then_arrival_whatever_is_cancelled():
    rng, queue, model = random.Random(0), WaitingTickets(), []
    for i in range(3000):
        model.append(ticket(i, rng.randrange(3)))
        queue.add(model[-1])
        while model and rng.random() < 0.45:
            if rng.random() < 0.5:
                queue.discard(model.pop(rng.randrange(len(model))))
            else:
                best = min(model, key=lambda ticket: ticket.first.priority)
                assert queue.pop(0.0) is best
                model.remove(best)
        assert (len(queue), queue.tokens) == (len(model), 2 * len(model))


def test_cancelled_tickets_are_let_go_though_they_never_reach_the_front():
    queue, cancelled = WaitingTickets(), ticket(1, priority=9)
    queue.add(ticket(0, priority=0))
    references = sys.getrefcount(cancelled)
    for _ in range(1000):
        queue.add(cancelled)
        queue.discard(cancelled)
    assert sys.getrefcount(cancelled) <= references + 2
