"""The checks that need only the pair, each a function `(PairMeasurements, CheckScores) -> Fault | None`."""
