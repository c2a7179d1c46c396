"""What every stage uses: warnings, the disk cache and the environment. It imports no torch."""
