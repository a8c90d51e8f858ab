"""What the Python API runs on: a request service, an event loop, logs and progress."""
