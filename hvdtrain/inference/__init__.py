"""Uses a trained model without training it: `eval`, `predict`, `export` and `hvdtrain.load`."""
