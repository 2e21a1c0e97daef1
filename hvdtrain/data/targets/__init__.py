"""What a model learns to predict for a sample: one label or several. Each form of `Targets` has one file here."""
