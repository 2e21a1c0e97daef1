"""Lists the images in folders and tar files, once, into an index."""
