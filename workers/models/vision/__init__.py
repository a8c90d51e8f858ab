"""The vision tower, which turns a picture into rows that stand in for tokens' embeddings."""
