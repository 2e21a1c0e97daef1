"""Long checks that are run by hand, as `python -m scripts.NAME`. The tests run some of them at a small size."""
