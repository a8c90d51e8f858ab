"""What a model's config says: its shapes, its options and its tensors' names. No torch."""
