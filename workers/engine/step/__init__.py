"""The data of one step: sequences, the plan, the model's inputs, and what the samples become."""
