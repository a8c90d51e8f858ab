"""Where the matrices of each part of a layer are in a checkpoint. No torch."""
