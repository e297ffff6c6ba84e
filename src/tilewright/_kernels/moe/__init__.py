"""What a layer of experts needs around its products."""
