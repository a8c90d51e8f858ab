"""Counters that never fall, and the ways to read them."""
