"""Running quantiles, computed with a table whose row n holds a list's first n items, sorted."""
