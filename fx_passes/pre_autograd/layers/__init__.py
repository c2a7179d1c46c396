"""What `repeated_layers` works with: a way to tell like code, and a way to cut a graph."""
