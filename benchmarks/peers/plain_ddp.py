"""DistributedDataParallel, under torchrun."""

import os

import torch
import torch.distributed as dist

from benchmarks.peers import common

device = common.claim(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if common.ON_GPU else "gloo")
model, optimizer = common.model_and_optimizer(device)
model, rank = torch.nn.parallel.DistributedDataParallel(model), dist.get_rank()
common.fit(model, optimizer, *common.loaders(rank), device, total=common.torch_total, save=common.saver(rank))
dist.destroy_process_group()
