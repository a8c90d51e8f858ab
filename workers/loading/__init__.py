"""Finding a model, on the hub or in a folder, and reading its config, tokenizer and weights."""
