"""Each page is a function that picks blocks from results and adds links and controls, as JSON."""
