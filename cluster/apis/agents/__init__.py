"""What the Responses API and the Messages API share: turns in, and a reply in parts out."""
