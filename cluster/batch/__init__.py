"""Batch jobs: a file of rows in, a file of replies out, resumed after any interruption."""
