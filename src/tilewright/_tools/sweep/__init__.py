"""`tilewright sweep`: attention against PyTorch's over a list of shapes, with the errors written to a CSV file."""
