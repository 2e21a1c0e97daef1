"""The ways in which images are stored. Each format has a scan that lists its images, and a `Source` that reads them."""
