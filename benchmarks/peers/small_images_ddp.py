"""The usual CIFAR script, tuned: DistributedDataParallel, SGD, a cosine, crops and flips, with all images in memory.

    torchrun --nproc-per-node 2 -m benchmarks.peers.small_images_ddp FOLDER EPOCHS LR SEED WIDTH DEPTH

It prints the top-1 on FOLDER/test after each epoch.
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image

from hvdtrain.models.speed_cnn import speed_cnn

BATCH, PADDING = 64, 4
folder, epochs, lr, seed = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo")
rank, workers = dist.get_rank(), dist.get_world_size()
torch.manual_seed(seed)
classes = sorted(os.listdir(folder / "train"))


def my_share(split):
    """Each worker decodes its own share of the images once, and keeps it."""
    files = sorted((folder / split).glob("*/*"))[rank::workers]
    images = torch.from_numpy(np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]))
    return images, torch.tensor([classes.index(file.parent.name) for file in files])


def normalised(images):
    return images.float().sub_(120).div_(64).permute(0, 3, 1, 2)


def augmented(padded, side):
    top, left = torch.randint(2 * PADDING + 1, (2, len(padded)))
    windows = padded.unfold(1, side, 1).unfold(2, side, 1).permute(0, 1, 2, 4, 5, 3)
    crops = windows[torch.arange(len(padded)), top, left].contiguous()
    is_flipped = torch.rand(len(crops)) < 0.5
    crops[is_flipped] = crops[is_flipped].flip(2)
    return crops


(images, labels), (test_images, test_labels) = my_share("train"), my_share("test")
side, padded = images.shape[1], F.pad(images, (0, 0, *[PADDING] * 4))
network = speed_cnn(len(classes), width=int(sys.argv[5]), depth=int(sys.argv[6])).to(memory_format=torch.channels_last)
model = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, forward_sync_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
steps = len(images) // BATCH
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * steps, pct_start=0.1, cycle_momentum=False)
torch.manual_seed(seed * workers + rank + 1)
for _ in range(epochs):
    model.train()
    for rows in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
        optimizer.zero_grad()
        F.cross_entropy(model(normalised(augmented(padded[rows], side))), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        answers = torch.cat([network.eval()(normalised(batch)).argmax(1) for batch in test_images.split(128)])
    counts = torch.tensor([(answers == test_labels).sum(), len(answers)])
    dist.all_reduce(counts)
    if rank == 0:
        print(f"top-1 {100 * counts[0] / counts[1]:.2f}", flush=True)
dist.barrier()
os._exit(0)  # with DDP still alive, Gloo's threads can abort the process at exit
