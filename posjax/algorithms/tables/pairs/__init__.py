"""Dynamic programs on two sequences, such as edit distance and time warping."""
