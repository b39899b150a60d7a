"""Running statistics: formulas in the count and in sums or central moments of the items."""
