"""What a name means: tables of the patterns that profilers, trainers and libraries write."""
