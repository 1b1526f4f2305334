"""Turn a workflow's declaration and a table into a trained model and its predictions."""
