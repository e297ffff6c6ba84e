"""`tilewright bench`: our speed beside every installed peer's."""
