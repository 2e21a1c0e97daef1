"""What the program needs from its machine: the device, timers, memory, files and the terminal."""
