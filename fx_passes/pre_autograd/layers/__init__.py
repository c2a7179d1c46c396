"""What `repeated_layers` works with: a way to tell like code, and how and where to cut."""
