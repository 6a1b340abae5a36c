"""Results as files and on screen."""
