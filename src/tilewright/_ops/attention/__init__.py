"""Dense attention. `api` is the public function; `torch_ops` has the operations that it and the drop-ins call."""
