"""From a prompt or a conversation to token ids."""
