"""Graphs from other tools: recognising their heads, and making networks of them."""
