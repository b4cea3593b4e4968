"""VisualDL's profiler API over our tables. Its definitions differ from ours, and stay in here."""
