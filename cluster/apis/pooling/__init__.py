"""The APIs that embed, rerank, score and classify: bodies in and replies out."""
