"""One group as Ray runs it: the rank actor, the links between ranks, the leader's stream."""
