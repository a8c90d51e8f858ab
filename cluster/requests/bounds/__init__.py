"""What keeps one request from holding up the others: size limits and worker threads."""
