"""The import paths that programs written for Machin use."""
