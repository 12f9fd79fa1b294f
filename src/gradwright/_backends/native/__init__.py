"""Generated C++ over a small runtime."""
