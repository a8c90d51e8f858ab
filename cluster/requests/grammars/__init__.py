"""Structured output: from a request's constraint to a checked llguidance grammar."""
