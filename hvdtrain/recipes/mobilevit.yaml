# MobileViT-S with plain SGD, as in the script of github.com/wilile26811249/MobileViT. The paper's own recipe is AdamW.
arch: timm:mobilevit_s
image_size: 256
epochs: 90
batch_size: 32
lr_per_256: 0.05
warmup_epochs: 0
schedule: cosine
momentum: 0.9
weight_decay: 0.00005
exif_rotate: false
