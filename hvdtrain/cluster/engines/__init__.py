"""The only code that imports Horovod, mpi4py or torch.distributed."""
