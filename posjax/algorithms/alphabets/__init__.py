"""Items that take only a few values, read as symbols by the families that need symbols."""
