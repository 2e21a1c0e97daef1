"""Ends a job in which no worker makes progress, and says where each is stuck. Start reading at `watchdog.py`."""
