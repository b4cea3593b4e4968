"""What a timeline shows of a run, at a cost that follows the pixels and not the events."""
