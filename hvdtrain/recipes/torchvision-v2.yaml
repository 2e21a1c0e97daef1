# torchvision's recipe for ResNet-50's IMAGENET1K_V2. It ran on 8 workers, so its learning rate was 0.5.
arch: resnet50
epochs: 600
batch_size: 128
lr_per_256: 0.125
warmup_epochs: 5
warmup_start_factor: 0.01
schedule: cosine
momentum: 0.9
weight_decay: 0.00002
norm_weight_decay: 0
label_smoothing: 0.1
mixup_alpha: 0.2
cutmix_alpha: 1.0
auto_augment: trivial
random_erase: 0.1
repeats: 4
# The reference scales its nominal 1 - 0.99998 by batch / epochs, here 1,024 / 600.
ema_decay: 0.99996587
ema_every: 32
image_size: 224
resize_size: 232
train_size: 176
