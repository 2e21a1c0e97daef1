"""Turns a decoded image into the augmented crop that the model sees."""
