"""One training step: the loss, the gradients' sum and the update."""
