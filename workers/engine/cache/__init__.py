"""Who holds which KV pages, and which pages can be shared."""
