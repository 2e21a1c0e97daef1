# After FFCV's 16-epoch ResNet-50, whose rate is 1.7 at 4,096.
arch: resnet50
blur_pool: true
flip_tta: true
epochs: 16
batch_size: 128
lr_per_256: 0.10625
warmup_epochs: 2
warmup_start_factor: 0.0001
schedule: linear
momentum: 0.9
weight_decay: 0.0001
norm_weight_decay: 0
label_smoothing: 0.1
image_size: 256
start_size: 160
train_size: 192
grow_between: [0.6875, 0.8125]
exif_rotate: false
