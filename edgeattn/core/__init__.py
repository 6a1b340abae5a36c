"""What every other package shares: errors, safe files, descriptions of models, detections and the letterbox."""
