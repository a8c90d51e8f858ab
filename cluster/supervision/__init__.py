"""Starts, watches and rebuilds the cluster: Ray, the router, the stats actor and the groups."""
