"""One decoder, and the descriptions that make it each family of models."""
