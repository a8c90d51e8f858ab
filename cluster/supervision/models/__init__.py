"""The served models: their editions, rollouts from one to the next, and idleness."""
