"""The layouts in which data sets come, one in each file. `detect.py` lists them."""
