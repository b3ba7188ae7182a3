"""The layers in which tokens meet. All others work token by token, and need not know of the tree."""
