"""Where images and labels are: one file for each layout. `layout.py` is their interface, and `detect.py` their list."""
