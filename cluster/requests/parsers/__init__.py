"""Parting a model's text into reasoning, content and tool calls, as it streams."""
