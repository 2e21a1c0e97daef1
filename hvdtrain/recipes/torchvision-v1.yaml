# The defaults of torchvision's classification reference, behind ResNet-50's IMAGENET1K_V1. It ran on 8 workers.
arch: resnet50
epochs: 90
batch_size: 32
lr_per_256: 0.1
warmup_epochs: 0
schedule: step
milestones: [30, 60]
milestones_of: 90
momentum: 0.9
weight_decay: 0.0001
exif_rotate: false
