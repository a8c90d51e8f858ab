import random
import sys

from lockstep.cluster.router.decisions.jobs import Job
from lockstep.cluster.router.decisions.waiting import WaitingJobs
from lockstep.protos.sequences import Submission, TokenSampling


def job(i, priority):
    return Job([Submission(i, (1, 2), TokenSampling(1), priority=priority)], print, 0, 0.0)


def test_jobs_leave_by_priority_then_arrival_whatever_is_cancelled():
    rng, queue, model = random.Random(0), WaitingJobs(), []
    for i in range(3000):
        model.append(job(i, rng.randrange(3)))
        queue.add(model[-1])
        while model and rng.random() < 0.45:
            if rng.random() < 0.5:
                queue.discard(model.pop(rng.randrange(len(model))))
            else:
                best = min(model, key=lambda job: job.first.priority)
                assert queue.pop(0.0) is best
                model.remove(best)
        assert (len(queue), queue.tokens) == (len(model), 2 * len(model))


def test_cancelled_jobs_are_let_go_though_they_never_reach_the_front():
    queue, cancelled = WaitingJobs(), job(1, priority=9)
    queue.add(job(0, priority=0))
    references = sys.getrefcount(cancelled)
    for _ in range(1000):
        queue.add(cancelled)
        queue.discard(cancelled)
    assert sys.getrefcount(cancelled) <= references + 2
