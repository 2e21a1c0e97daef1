# Small images from scratch, after airbench (Jordan, arXiv 2404.00498). speedrun.py has what follows --epochs.
arch: speed_cnn
whiten: true
epochs: 10
batch_size: 64
val_batch_size: 128
optimizer: muon
momentum: 0.8
lr_per_256: 0.02
lr_scaling: sqrt
warmup_start_factor: 0.1
schedule: linear
weight_decay_on: matrices
label_smoothing: 0.1
alternate_flips: true
min_crop_area: 0.6  # for photos, which are scaled down
