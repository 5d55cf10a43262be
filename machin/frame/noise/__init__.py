"""Noise for exploring with continuous actions."""
