"""Doors in processes of their own, and their links to the router."""
