"""What every API shares: the runner, errors, and the reading and limits of a body."""
