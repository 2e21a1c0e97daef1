"""Offers the parts of `Trainer` to users who write the training loop themselves."""
