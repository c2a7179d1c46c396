"""The host target: C text, and the compiler that builds it."""
