"""Scoring what a model gives besides boxes: masks, keypoints and oriented boxes."""
