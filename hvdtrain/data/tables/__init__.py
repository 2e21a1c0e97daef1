"""Reads the tables that users bring: labels, class lists and class weights. `reader.py` cuts all of them into cells."""
