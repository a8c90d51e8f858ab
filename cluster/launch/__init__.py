"""The launcher's side of a cluster: its driver process, and the local Ray."""
