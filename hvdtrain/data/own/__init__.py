"""Supports the Dataset and IterableDataset objects that users pass in, with the behaviour of a plain PyTorch loop."""
