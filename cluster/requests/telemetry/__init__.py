"""What is recorded of a single request: its times, its log lines and its trace span."""
