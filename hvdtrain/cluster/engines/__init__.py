"""The back ends that carry out collectives. No other code imports Horovod, mpi4py or torch.distributed."""
