"""From a path to the captures of one run: discover, select, parse, assemble."""
