"""One decoder, and the parts of it that one rank holds."""
