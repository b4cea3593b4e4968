"""The server, its pages and the HTML report."""
