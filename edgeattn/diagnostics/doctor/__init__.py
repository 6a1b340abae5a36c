"""Checking that this machine can run models, and proving it with a whole one."""
