"""Asking llguidance whether it takes a schema. This belongs in the child process alone."""

import functools
import json

from llguidance import LLMatcher


def problem_with(schema: object) -> str:
    """Why llguidance refuses this schema, or "" if it does not."""
    return problem_with_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def expressible(schema: object) -> bool:
    """Whether llguidance understands this schema, even if only to find that nothing meets it."""
    problem = problem_with(schema)
    return not problem or "Unsatisfiable" in problem


@functools.lru_cache(maxsize=256)
def problem_with_grammar(grammar: str) -> str:
    """The same for a serialized grammar."""
    return LLMatcher.validate_grammar(grammar)
