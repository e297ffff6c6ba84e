"""Right PTX from which ptxas makes wrong machine code: how each case is seen, and how it is avoided."""
