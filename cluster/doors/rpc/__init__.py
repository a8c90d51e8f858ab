"""The gRPC door, and what dials it."""
