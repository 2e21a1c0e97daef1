"""Where files lie: on a disk, in a bucket, on a web server or on the hub."""
