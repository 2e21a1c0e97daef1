"""Access to files wherever they are stored: on a disk, in a bucket, on a web server or on the Hugging Face Hub."""
