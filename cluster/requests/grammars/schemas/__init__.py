"""A JSON schema as its sender wrote it, rewritten in the keywords that llguidance enforces."""
