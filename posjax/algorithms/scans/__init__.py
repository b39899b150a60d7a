"""What the families of scans share. A scan carries a small state along the list."""
