"""Trainers' commands on a cluster's models."""
