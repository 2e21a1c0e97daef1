"""Which class and which split an image belongs to: from its folders, or from the files beside them."""
