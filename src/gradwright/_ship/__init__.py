"""Shipping: from a model to a verified file, and from that file back to something to call."""
