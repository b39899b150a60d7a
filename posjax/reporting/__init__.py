"""Tables and figures, from saved runs."""
