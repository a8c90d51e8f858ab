"""Checks a request once, into a type that the rest of the layer trusts."""
