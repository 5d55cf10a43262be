"""A function of tensors to a compiled one. docs/capture.md explains the mechanism.

This is the only package that touches PyTorch's private or experimental APIs.
"""
