"""`fmha` and `fmhca`: run, check and time attention, with the flags of TensorRT-LLM's tools of those names."""
