"""From bytes to augmented pixels."""
