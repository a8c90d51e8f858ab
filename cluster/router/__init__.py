"""Admission, routing and failover over the group streams."""
