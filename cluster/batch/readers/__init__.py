"""One reader per input format. Each streams `Row`s."""
