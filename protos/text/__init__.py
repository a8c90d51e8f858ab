"""What a `RequestService` speaks: requests and their options in, and results out."""
