"""`hvdtrain.launch`: local workers, started from a script or a notebook."""
