"""`tw.quantize`, from its arguments to its launch."""
