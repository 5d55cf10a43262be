"""The stock callbacks."""
