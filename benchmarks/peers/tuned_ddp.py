"""DistributedDataParallel as an expert sets it up, under torchrun. With `alone`, the same without communication.

It has channels_last, a fused optimizer, gradients as views of DDP's buckets and no broadcast of buffers. Images stay
uint8 from the decoder to the device.
"""

import os

import torch
import torch.distributed as dist
from torchcodec.decoders import decode_image
from torchvision.transforms import v2

from benchmarks.peers import common
from benchmarks.peers.common import task

device = common.claim(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if common.ON_GPU else "gloo")
model, optimizer = common.model_and_optimizer(device, channels_last=True, fused=True)
if not task.alone:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
if task.settings.get("compile"):
    model = torch.compile(model)
crops = {
    "train": v2.Compose([v2.RandomResizedCrop(task.size), v2.RandomHorizontalFlip()]),
    "val": v2.Compose([v2.Resize(round(task.size / 0.875)), v2.CenterCrop(task.size)]),
}
common.fit(
    model,
    optimizer,
    *common.loaders(dist.get_rank(), crops, loader=decode_image, is_tuned=True),
    device,
    total=common.torch_total,
    save=common.saver(dist.get_rank()),
    prepare=lambda images: images.contiguous(memory_format=torch.channels_last).float().sub_(115).div_(57),
)
dist.barrier()
os._exit(0)  # with DDP still alive, Gloo's threads can abort the process at exit
