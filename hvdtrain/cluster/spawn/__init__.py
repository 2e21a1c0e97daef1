"""Implements `hvdtrain.launch`, which starts local workers from a script or a notebook."""
