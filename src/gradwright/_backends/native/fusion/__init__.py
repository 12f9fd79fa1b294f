"""Decides which nodes one kernel computes together, whatever the device."""
