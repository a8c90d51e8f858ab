"""The parent's side of `trial.py`: a few child processes, started when first needed."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from lockstep.cluster.requests.bounds import limits
from lockstep.protos.errors import UnavailableError
from lockstep.protos.model import TokenizerSpec

_TRIAL_MODULE = "lockstep.cluster.requests.grammars.trial"
_ATTEMPTS = 5
# A child's own limit counts CPU time, which one that is stopped or blocked does not spend.
_SILENCE_S = 120.0
# How a child ends by its own fault: its stack or its memory ran out, in Rust or in Python (0).
_OWN_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, 0)


class GrammarChecker:
    """`check` and `ask` block. Each thread that is in one at one time has a child to itself."""

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._children: set[subprocess.Popen[bytes]] = set()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False
        self.ask = functools.lru_cache(maxsize=128)(self._ask)

    def close(self) -> None:
        """End the children, busy ones too. They also end by themselves if this process dies."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
            for child in self._children:
                child.kill()
        for child in idle:
            self._discard(child)

    def check(self, text: str, may_be_gbnf: bool) -> tuple[str, str]:
        """The serialized grammar, and why it cannot be used ("" if it can)."""
        grammar, problem = self.ask("try", text, may_be_gbnf, None, None)
        # Loading the model's vocabulary takes a while. Only a grammar that names tokens needs it.
        if "token" in problem.lower():
            spec = self._tokenizer
            return self.ask("try", text, may_be_gbnf, spec.tokenizer_json, spec.eos_token_id)
        return grammar, problem

    def _ask(self, *question: object) -> tuple[Any, str]:
        """The result of one of the child's jobs, and its problem. Callers must not change it.

        A grammar is blamed only for running out of time, or for a crash that it repeats.
        """
        line, endings = json.dumps(question).encode() + b"\n", []
        for _ in range(_ATTEMPTS):
            outcome = self._exchange(line)
            if isinstance(outcome, bytes):
                result, problem = json.loads(outcome)
                return result, problem
            if outcome == -signal.SIGPROF or (outcome in _OWN_FAULTS and outcome in endings):
                return "", (
                    "it is too complex: its rules nest too deeply, an object has thousands of "
                    f"properties, or it needs more than {limits.MAX_GRAMMAR_CPU_S:g} s to compile"
                )
            endings.append(outcome)
        raise UnavailableError(
            f"`python -m {_TRIAL_MODULE}`, which checks grammars, ended {_ATTEMPTS} times in a row "
            f"before it answered (exit statuses {endings}, where None means that it did not start)"
        )

    def _exchange(self, line: bytes) -> bytes | int | None:
        """A child's answer, or how it ended. None if it ended before it was asked."""
        if (child := self._take()) is None:
            return None
        assert child.stdin is not None and child.stdout is not None
        with _killed_if_silent(child):
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(line)
                child.stdin.flush()
            answer: bytes = child.stdout.readline()
        with self._lock:
            if answer.endswith(b"\n") and not self._closed:
                self._idle.append(child)
                return answer
        self._discard(child)
        if self._closed:
            raise UnavailableError("the server is shutting down")
        return child.returncode

    def _take(self) -> "subprocess.Popen[bytes] | None":
        with self._lock:
            child = self._idle.pop() if self._idle else None
        if child is not None and child.poll() is None:
            return child
        if child is not None:
            self._discard(child)
        return self._start()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        with self._lock:
            if self._closed:
                raise UnavailableError("the server is shutting down")
            child = subprocess.Popen(
                [sys.executable, "-m", _TRIAL_MODULE, str(limits.MAX_GRAMMAR_CPU_S)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd="/",  # `-m` would import from it
                start_new_session=True,  # Ctrl-C is for the parent
            )
            self._children.add(child)
        assert child.stdout is not None
        with _killed_if_silent(child):
            greeting = child.stdout.readline()
        if greeting != b"ready\n":  # so that no grammar is blamed for it
            self._discard(child)
            return None
        return child

    def _discard(self, child: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            self._children.discard(child)
        with contextlib.suppress(BrokenPipeError), child:  # leaving closes its pipes and waits
            child.kill()


@contextlib.contextmanager
def _killed_if_silent(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Kill the child if the block outlasts `_SILENCE_S`. Such an ending blames no grammar."""
    timer = threading.Timer(_SILENCE_S, child.kill)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
