"""What `ascend-backend run` does inside each Python process of the user's command."""
