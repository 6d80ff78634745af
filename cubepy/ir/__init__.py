"""The structured SSA form in which every kernel is held between the frontend and a back end."""
