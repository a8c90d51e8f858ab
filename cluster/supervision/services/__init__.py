"""The actors that all models share, and that come back by themselves: router, stats and doors."""
