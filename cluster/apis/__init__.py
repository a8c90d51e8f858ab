"""The JSON APIs, for the HTTP door and batch jobs: bodies in, replies out, and no transport."""
