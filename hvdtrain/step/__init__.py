"""The parts of one training step: the loss, the sum of the gradients over the workers, and the optimizer's update."""
