"""From what a user asked for to a run that is ready to train."""
