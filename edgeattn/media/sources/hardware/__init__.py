"""Decoding on a Jetson's or a desktop GPU's video engine. FFmpeg still reads the file or the network."""
