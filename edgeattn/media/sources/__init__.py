"""Images, videos and cameras."""
