"""Choose the fastest formulation for each Linear of a model, and confirm the choice on the whole."""
