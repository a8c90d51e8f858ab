import errno
import socket
from contextlib import closing

from lockstep.workers.pages.wire import Port, Wire


def test_a_port_outlives_an_accept_that_fails(monkeypatch):
    accept, errors = socket.socket.accept, [errno.EMFILE, errno.ECONNABORTED]

    def failing(listener):
        if errors:
            raise OSError(errors.pop(), "for now")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    with closing(Port("127.0.0.1", "secret", 60)) as port:
        port.serve(lambda wire: wire.send(b"here"))
        with closing(Wire.dial(port.address, "secret", 60)) as wire:
            assert wire.receive(4).tobytes() == b"here" and not errors
