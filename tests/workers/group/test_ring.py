"""A pipeline's ring, over real sockets."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep.workers.group.ring import RingPipe


@pytest.fixture(params=[2, 3])
def ring(request):
    pipes = [RingPipe("127.0.0.1") for _ in range(request.param)]
    addresses = [pipe.address for pipe in (*pipes[1:], pipes[0])]
    with ThreadPoolExecutor(len(pipes)) as pool:
        list(pool.map(RingPipe.join, pipes, addresses))
    yield pipes
    for pipe in pipes:
        pipe.close()


def test_every_stage_may_send_more_than_a_socket_holds_before_any_reads(ring):
    sent = [[bytes([stage]) * 2**24, b"", b"last"] for stage in range(len(ring))]
    for pipe, messages in zip(ring, sent, strict=True):
        for message in messages:
            pipe.send(message)
    assert [[pipe.receive() for _ in range(3)] for pipe in ring] == [sent[-1], *sent[:-1]]


def test_closing_wakes_this_stage_and_the_next(ring):
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(pipe.receive) for pipe in ring[:2]]
        ring[0].close()
        assert all(isinstance(future.exception(), OSError) for future in waiting)
