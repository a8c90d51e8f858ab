"""The router's decisions, with no network and no clock, so that they can be simulated."""
