"""Running quantiles, whose table has the sorted prefixes of a list as its rows."""
