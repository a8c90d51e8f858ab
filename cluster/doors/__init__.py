"""The public doors: gRPC and OpenAI-style HTTP, each a thin shell over a `RequestService`."""
