"""Turns the sample indices that the plan asks for into batches on the device."""
