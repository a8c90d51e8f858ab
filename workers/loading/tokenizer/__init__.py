"""From a checkpoint's files to a tokenizer that encodes as `AutoTokenizer` does."""
