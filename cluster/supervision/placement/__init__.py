"""Which node and which GPU each rank gets."""
