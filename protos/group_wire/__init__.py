"""The stream between the router and a group's leader: its messages, stubs and codec."""
