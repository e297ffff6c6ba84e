"""Dense attention. `api` is the public function; `operations` has the flat forms that it and the drop-ins call."""
