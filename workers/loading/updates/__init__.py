"""Weights and adapters that arrive while a model serves. No torch."""
