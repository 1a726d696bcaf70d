"""The CPU kernels, written for Numba.

They are compiled in a process of their own, which imports this folder as a package without the
rest of prenorm: hence the relative imports. Only `records` and `target` are used at run time.

    records     the arguments of each kernel          target      the instruction set
    language    typed functions for Numba             vectors     one register's worth of numbers
    tiles       the register-tile product             matrices    bounds, dtypes, copies
    functions   exp, activations, dropout             team        how threads share a program
    linear, product, pointwise, norm, rotary, scores, attention, maps: the kernels
    build       all of it -> one object file
"""
