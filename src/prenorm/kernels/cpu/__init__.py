"""The CPU back end. A call is recorded as a graph, and runs as one program of native kernels.

docs/architecture.md lists the files.
"""
