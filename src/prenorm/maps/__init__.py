"""Attention maps: choosing part of them, and attributing with them."""
