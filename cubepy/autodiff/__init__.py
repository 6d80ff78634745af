"""Automatic differentiation of the IR. `cubepy.gradients` records launches, and runs what it makes.

| module        | its job                                                                     |
| ------------- | --------------------------------------------------------------------------- |
| `rules`       | the partial derivatives of each operation                                   |
| `activity`    | which values a gradient flows through, and where it cannot                  |
| `liveness`    | what a region needs, and dead code removal that drops idle checks           |
| `planes`      | the adjoints of plane operations                                            |
| `checkpoints` | runs a loop backwards in constant memory                                    |
| `reverse`     | reverse mode, which recomputes what it needs                                |
| `forward`     | forward mode                                                                |
| `marks`       | expands `grad` and `jacobian`, and removes the marks that guide all this    |
| `logs`        | saves what cannot be recomputed, during the forward launch                  |
| `derived`     | a derived kernel, and its specialisation for a launch                       |
| `adjoint`     | puts those together: a kernel's logging version, and its adjoint            |
"""
