"""This machine: its device, clocks, memory, disks and screen."""
