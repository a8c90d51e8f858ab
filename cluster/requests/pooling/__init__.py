"""Requests to a model that pools: their inputs as tokens, their run, and their results."""
