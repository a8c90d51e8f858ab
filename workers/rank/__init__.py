"""One process of a group: it loads its share of the model, sizes its memory and runs steps."""
