"""Lists the images in folders, tar files and label files, once, into an index."""
