"""Labels images with a trained model: python predict.py MODEL IMAGE..."""

import sys

import hvdtrain

model, *images = sys.argv[1:]
classifier = hvdtrain.load(model)
for image, result in zip(images, classifier.predict(images), strict=True):
    print(f"{image}: {result.label} ({result.confidence:.0%})")
