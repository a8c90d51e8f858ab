"""`lockstep verify`: answers a job's rows again, and compares them with its output."""
