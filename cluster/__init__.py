"""The serving side: doors, the request layer, the router, supervision and stats."""
