"""The request layer: text in, text out, over any source of tokens."""
