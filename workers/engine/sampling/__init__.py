"""What decides a sequence's next token, besides the logits: rules, a grammar and a seed."""
