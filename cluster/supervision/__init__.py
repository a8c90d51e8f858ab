"""The actors that start, watch and rebuild the router, the stats actor and the groups."""
