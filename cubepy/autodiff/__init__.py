"""Automatic differentiation of the IR. `cubepy.gradients` records launches, and runs what it makes.

| module        | its job                                                                     |
| ------------- | --------------------------------------------------------------------------- |
| `rules`       | the partial derivatives of each operation                                   |
| `activity`    | which values a gradient flows through, and where it cannot                  |
| `liveness`    | what a region needs, and dead code removal that drops idle checks           |
| `planes`      | the adjoints of plane operations                                            |
| `checkpoints` | runs a loop backwards in constant memory                                    |
| `reverse`     | reverse mode, which recomputes what it needs; with `replay` and `loops`     |
| `forward`     | forward mode; `linearity` says which hand-written rules suit it             |
| `limits`      | the derivatives of `svd` and `eigh` where their values repeat               |
| `marks`       | expands `grad` and `jacobian`, and removes the marks that guide all this    |
| `preparation` | brings a kernel into the form that reverse mode takes                       |
| `logs`        | saves what cannot be recomputed, during the forward launch                  |
| `accesses`    | accesses as linear functions of positions and trips                         |
| `fusion`      | fuses an adjoint's loops over one row                                       |
| `gathers`     | transposes sums into shared items, so that they need no atomics             |
| `plans`       | chooses the kernels of an adjoint, from the numbers of a launch             |
| `derived`     | a derived kernel, and its specialisation for a launch                       |
| `adjoint`     | puts those together: a kernel's logging version, and its adjoint            |
"""
