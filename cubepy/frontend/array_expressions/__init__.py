"""NumPy's arithmetic on views, which becomes ordinary loops.

    out[i] = np.abs(p[i] - q[j])    ->      for k in range(n): out[i, k] = abs(p[i, k] - q[j, k])

An operator on views emits no loop. It gives an `Expression` (`expression.py`): a shape, and a way
to compute the item at an index. A reduction or an assignment then walks it (`nests.py`).
"""
