"""With this folder on its path, a Python that is to be a worker of Ray asks server.py for a fork.

If Ray renames its script, its workers only start slowly again.
"""

import os
import sys

if sys.argv[0].endswith("default_worker.py"):
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["LOCKSTEP_TEST_FORKS"])
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(json.dumps([sys.argv, dict(os.environ)]).encode())
        server.shutdown(socket.SHUT_WR)
        server.recv(1)  # Ray takes the end of this process for the worker's.
    os._exit(0)
