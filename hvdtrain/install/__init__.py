"""Builds, installs and checks Horovod. Everything here works without Horovod being installed."""
