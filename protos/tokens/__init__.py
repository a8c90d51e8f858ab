"""What a `TokenBackend` speaks: prompts and tasks in, and updates out."""
