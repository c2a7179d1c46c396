"""What happens on a kernel's first real inputs: verification, and tuning."""
