"""The CPU back end. A call is recorded as a graph, and runs as one program of native kernels.

backend     records the steps of a call, and fuses them       graph       what it records
forward     a graph -> the kernels' steps                     backward    the same for gradients
program     places their buffers, and runs them               operators   autograd, compiler
library     compiles, caches and loads the kernels            native/     the kernels
"""
