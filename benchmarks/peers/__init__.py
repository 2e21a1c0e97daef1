"""hvdtrain and the scripts that it is compared with. `benchmarks.training` starts them."""
