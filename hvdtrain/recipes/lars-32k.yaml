# ResNet-50 at a batch of 32,768, after NUS-HPC-AI-Lab/LARS-ImageNet-PyTorch, with LARS of You et al. (arXiv 1708.03888).
arch: resnet50
epochs: 90
batch_size: 128
global_batch_size: 32768
optimizer: lars
lr_per_256: 2.8284271247461903  # 32 at this batch, and the source's rates at the others
lr_scaling: sqrt
warmup_epochs: 14
warmup_start_factor: 0
schedule: poly
poly_power: 2
momentum: 0.9
weight_decay: 0.0001
norm_weight_decay: 0  # LARS then leaves these parameters' steps as they are, too
bias_weight_decay: 0
label_smoothing: 0.1
exif_rotate: false
