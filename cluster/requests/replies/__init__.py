"""From generated tokens to the text and logprobs of a reply."""
