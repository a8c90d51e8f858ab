"""How weights, KV pages and a step's batch are laid out on the card."""
