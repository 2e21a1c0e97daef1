"""Finds near-duplicates: copies of an image that were resized, recompressed, flipped, brightened or lightly cropped.

Every sum here is one of whole numbers that its float type holds exactly. So the order in which a CPU or a BLAS
library adds them changes nothing, and all workers find the same pairs.
"""
