"""A log that nothing reads."""

import os
import subprocess
import sys

from lockstep.cli import stderr
from tests.support.doors import PATIENCE_S

# This is `lockstep serve` over a stand-in cluster, whose log lines fill the pipe from a thread.
CHATTY_SERVER = """
import logging, select, sys, threading, time
import lockstep.server
from lockstep.cli import main, stderr

class Server:
    http_url = grpc_address = ""
    def __init__(self, **options): pass
    def stop(self): print("stopped")
    def chatter(self):
        for _ in range(2000):
            logging.getLogger("lockstep").info("word " * 200)
    def wait(self):
        threading.Thread(target=self.chatter, daemon=True).start()
        while select.select([], [2], [], 0)[1]:
            time.sleep(0.01)
        print("full", flush=True)
        while True:
            time.sleep(0.01)

lockstep.server.Server, stderr.PATIENCE_S = Server, 0.1
sys.exit(main.main(["serve", "model"]))
"""


def test_sigterm_stops_a_server_whose_log_is_full():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CHATTY_SERVER], **pipes) as process:
        try:
            assert process.stdout.readline() == b"full\n"
            process.terminate()
            assert process.wait(PATIENCE_S) == 0
            assert process.stdout.read() == b"stopped\n"
        finally:
            process.kill()


def test_a_reader_that_returns_is_told_what_it_missed(monkeypatch):
    monkeypatch.setattr(stderr, "PATIENCE_S", 0)
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as reader, open(writing, "w") as writer:
        stream = stderr.LossyStream(writer)
        stream.write("x" * 2**21)
        kept = len(reader.read(2**21))
        stream.write("next\n")
        note = f"\nlockstep: {2**21 - kept} characters were dropped, as nothing read them\n"
        assert reader.read(1000).decode() == note + "next\n"
