"""Three suites of algorithms, for the looped model to learn and `prove` to prove."""
