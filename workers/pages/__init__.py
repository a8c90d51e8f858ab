"""Pages outside their pool: their one form, their tiers, and the copies. No torch."""
