"""Pictures: from a URL or a file's bytes to the tiles that a model's tower takes."""
