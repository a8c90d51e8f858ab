"""Groups of ranks: how each is started, watched and rebuilt, and the fleets that they form."""
