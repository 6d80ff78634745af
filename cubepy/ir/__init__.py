"""The structured SSA form in which every kernel is held between the frontend and a back end.

Start with `nodes`, `ops` and `types`. `builder` and `rewriter` make IR; `printer`, `verifier` and
`digest` read it. The rest is data that several stages share, such as `Target`, `Grid` and layouts.
"""
