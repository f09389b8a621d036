"""What is known of a graph: its tables, their lookups, and the ops that are built bit by bit."""
