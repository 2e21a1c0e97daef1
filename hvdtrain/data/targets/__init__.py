"""What a model learns to predict for a sample: one label, several, or numbers. Each form has one file here."""
