"""Who holds which KV pages and slots of recurrent state, and which of them can be shared."""
