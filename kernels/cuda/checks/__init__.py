"""The self-check, which compares each kernel with the reference before the card serves."""
