"""Connects a job's workers and keeps them in agreement.

No other package imports horovod, mpi4py or torch.distributed.
"""
