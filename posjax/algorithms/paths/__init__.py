"""Path algorithms on graphs, such as that of Floyd and Warshall."""
