"""One tensor-parallel group: its engine, models, loading and ranks."""
