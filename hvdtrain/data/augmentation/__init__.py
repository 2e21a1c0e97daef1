"""Turns a decoded picture into the crop that the model sees."""
