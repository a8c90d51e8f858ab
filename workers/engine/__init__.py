"""One group's engine: plan a step, execute it, apply its tokens."""
