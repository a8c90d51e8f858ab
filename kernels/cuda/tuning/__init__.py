"""Which tile a matmul uses: a table by architecture, and the winners timed on the user's card."""
