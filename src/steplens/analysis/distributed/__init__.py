"""What only the ranks together can say: waits, clocks, groups and the slow rank."""
