"""Gradients across launches: `Tape`. The adjoint of each kernel comes from `cubepy.autodiff`.

| module       | its job                                                             |
| ------------ | ------------------------------------------------------------------- |
| `arithmetic` | the few kernels that the tape needs itself                          |
| `storages`   | which tensors share memory                                          |
| `saved`      | what a tensor held, copied only if something is about to change it  |
| `shadows`    | the cotangents of a backward pass                                   |
| `dispatch`   | compiles and launches the kernels that differentiation derives      |
| `entries`    | one kind of entry for each kind of step, with its backward pass     |
| `recorder`   | turns steps into entries, and notices changes that were no step     |
| `tape`       | the public class, and checkpoints                                   |
"""
