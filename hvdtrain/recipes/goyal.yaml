# Goyal et al., "Accurate, Large Minibatch SGD" (arXiv 1706.02677). Their colour augmentation is not included.
arch: resnet50
epochs: 90
batch_size: 32
lr_per_256: 0.1
warmup_epochs: 5
warmup_start_lr: 0.1
schedule: step
milestones: [30, 60, 80]
milestones_of: 90
momentum: 0.9
nesterov: true
weight_decay: 0.0001
norm_weight_decay: 0
zero_init_residual: true
head_init_std: 0.01
exif_rotate: false
