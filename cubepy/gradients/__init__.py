"""Gradients across launches: `Tape`. The adjoint of each kernel comes from `cubepy.autodiff`.

| module       | its job                                                             |
| ------------ | ------------------------------------------------------------------- |
| `arithmetic` | the few kernels that the tape needs itself                          |
| `storages`   | which tensors share memory                                          |
| `saved`      | what a tensor held, copied only if something is about to change it  |
| `shadows`    | the cotangents of a backward pass                                   |
| `patterns`   | what launches of one kernel on like tensors have in common          |
| `dispatch`   | compiles and launches the kernels that differentiation derives      |
| `entries`    | what a tape keeps of a step; the entries for copies and obstacles   |
| `launches`   | the entry for a launch of a kernel                                  |
| `calls`      | that for a call of a library function, which has a rule             |
| `host`       | those for values that leave for the host, and floats that come back |
| `new_arrays` | which of NumPy's arrays were made within a tape's block             |
| `recorder`   | turns steps into entries, and notices changes that were no step     |
| `backward`   | the backward pass; `checkpoints` runs parts of the program again    |
| `tape`       | the public class                                                    |
"""
