"""The child process that lowers schemas and tries grammars: one JSON line in, and one out.

llguidance recurses over a grammar's rules, so a long chain of them overflows the native stack, and
some small grammars compile for minutes. Neither can be stopped on a thread. Here they cost one
process, and whatever passes is safe for the engine, whose threads have more stack.
"""

import contextlib
import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from lockstep.cluster.requests.grammars.arguments import ArgumentRules
from lockstep.cluster.requests.grammars.endings import can_end
from lockstep.cluster.requests.grammars.regular import input_pattern
from lockstep.cluster.requests.grammars.schemas.document import SchemaError
from lockstep.cluster.requests.grammars.schemas.lowering import Gap, lower
from lockstep.cluster.requests.parsers.formats import CALL_FORMATS

_STACK_BYTES = 1 << 20
_MEMORY_BYTES = 4 << 30
# llguidance reads `?start:` and `start[capture]:` as Lark, but would first mistake them for GBNF.
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*[:\[]", re.MULTILINE)


def try_grammar(
    text: str, may_be_gbnf: bool, tokenizer_json: str | None, eos_id: int | None
) -> tuple[str, str]:
    """The serialized grammar, and why it cannot be used ("" if it can)."""
    try:
        is_ready = not may_be_gbnf or _LARK_START.search(text)
        grammar = text if is_ready else grammar_from("grammar", text)
    except ValueError as error:
        return "", f"it has no Lark `start:` rule, and is not valid GBNF. {error}"
    tokenizer = LLTokenizer(tokenizer_json or "byte", eos_token=eos_id, slices=[])
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():
        return grammar, matcher.get_error().strip()
    if may_be_gbnf and not grammar.lstrip().startswith("{") and not can_end(grammar):
        return grammar, "every text of it must contain another, without end"
    matcher.compute_bitmask()
    problem = matcher.get_error().partition("\n")[0]
    return grammar, "no text matches it" if problem.startswith("NoExtension") else problem


def lower_schemas(texts: list[str], closed: bool) -> tuple[list[Any], str]:
    """Each schema for llguidance with its gaps, and why one cannot be used ("" if all can)."""
    return [lower(json.loads(text), closed, f"{i}_") for i, text in enumerate(texts)], ""


def write_arguments(
    format_name: str, tools_text: str, token_ids: list[tuple[str, int]], options_text: str
) -> tuple[tuple[list[str], list[list[Gap]]], str]:
    """The rules for these lowered schemas in a format's syntax, and each schema's gaps."""
    syntax, lines, gaps = CALL_FORMATS[format_name].syntax, [], []
    assert syntax is not None
    for index, schema in enumerate(json.loads(tools_text)):
        rules = ArgumentRules(
            f"arguments_{index}", syntax, dict(token_ids), json.loads(options_text)
        )
        rules.write(schema)
        lines += rules.lines
        gaps.append(list(dict.fromkeys(rules.gaps)))
    return (lines, gaps), ""


_JOBS: dict[str, Callable[..., tuple[Any, str]]] = {
    "try": try_grammar,
    "lower": lower_schemas,
    "arguments": write_arguments,
    "input": lambda syntax, definition: (input_pattern(syntax, definition), ""),
}


def answer(job: str, *arguments: object) -> tuple[Any, str]:
    """A job's result and its problem. Running out of stack or memory ends the process instead."""
    try:
        return _JOBS[job](*arguments)
    except SchemaError as error:
        return [], str(error)
    except (RecursionError, MemoryError):
        raise
    except BaseException as error:  # a panic in llguidance is not an `Exception`
        return "", f"checking it raised {type(error).__name__}: {error}"


def _serve(cpu_limit_s: float) -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        # CPU time, so that a busy machine refuses nothing more. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, cpu_limit_s)
        print(json.dumps(answer(*json.loads(line))), flush=True)


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # already lower, or not on this system
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(float(sys.argv[1]),)).start()
