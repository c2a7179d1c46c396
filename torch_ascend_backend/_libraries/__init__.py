"""What we know of other libraries, one module for each. None of them imports its library."""
