"""Reading what users send, within limits: single fields, JSON and files' encodings."""
