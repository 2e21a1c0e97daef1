"""From the plan's indices to batches on the device."""
